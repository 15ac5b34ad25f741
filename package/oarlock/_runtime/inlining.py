"""Compiling a helper only as far as LLVM's IR, which each kernel that calls it then takes in.

Numba would also optimise every helper, and make machine code of it that nothing calls. A kernel has
dozens of helpers, so that would be a third of its time to compile.
"""

from typing import Any

from numba.core import codegen, compiler

from oarlock._runtime.assumptions import require_names

require_names(
    "Numba",
    "numba.core.codegen:JITCodeLibrary._ensure_finalized",
    "numba.core.codegen:JITCodeLibrary._finalize_final_module",
    "numba.core.codegen:JITCodeLibrary._finalized",
    "numba.core.codegen:JITCodeLibrary._optimize_final_module",
    "numba.core.codegen:JITCodeLibrary._optimize_functions",
)


class _NoMachineCode:
    """What Numba takes for the generator that has loaded a helper."""

    def set_env(self, name: str, environment: object) -> None:
        """Drop the helper's Python objects, which only `print` and object mode would read."""


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    codegen = _NoMachineCode()

    def _optimize_functions(self, module: object) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class HelperCompiler(compiler.Compiler):  # type: ignore[misc]
    """The ``pipeline_class`` of a function that only our own kernels call."""

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().define_pipelines()
