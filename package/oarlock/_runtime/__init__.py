"""All that is unsafe or tied to a version: the compiler, raw memory, threads and devices."""
