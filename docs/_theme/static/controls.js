"use strict";

// The controls of one optimizer or scheduler, as values for its formula and as a Python call.
class Controls {
  static LINE = 80;

  constructor(run, element) {
    this.run = run;
    this.element = element;
    this.positions = {};
    for (const control of run.controls) {
      const input = element.querySelector(`[name="${control.label}"]`);
      this.show(control, input, control.start);
      input.addEventListener("input", () => this.move(control, input));
    }
  }

  get isShown() {
    return this.element.querySelector(".shown")?.checked ?? true;
  }

  stop(control) {
    return control.stops[this.positions[control.label]];
  }

  show(control, input, position) {
    this.positions[control.label] = position;
    input[control.kind === "switch" ? "checked" : "value"] = position;
    if (control.kind !== "slider") return;
    input.ariaValueText = this.stop(control).code;
    input.nextElementSibling.textContent = this.stop(control).code;
  }

  isRefused(positions) {
    const holds = ([label, position]) => positions[label] === position;
    return this.run.conflicts.some((conflict) => Object.entries(conflict).every(holds));
  }

  // A control stops short of a call that the package would refuse.
  move(control, input) {
    let position = Number(control.kind === "switch" ? input.checked : input.value);
    const back = Math.sign(this.positions[control.label] - position);
    while (back && this.isRefused({ ...this.positions, [control.label]: position })) position += back;
    this.show(control, input, position);
  }

  scope() {
    const chosen = {};
    for (const control of this.run.controls) {
      for (const [symbol, value] of Object.entries(this.stop(control).symbols)) {
        chosen[symbol] = Array.isArray(value) ? [...(chosen[symbol] ?? []), ...value] : value;
      }
    }
    return { ...this.run.symbols, ...chosen };
  }

  call(variable, ...others) {
    const parameters = Map.groupBy(this.run.controls, (control) => control.parameter);
    const keywords = [...parameters].map(([parameter, controls]) => {
      const [open = "", close = ""] = controls[0].brackets;
      return `${parameter}=${open}${controls.map((each) => this.stop(each).code).join(", ")}${close}`;
    });
    keywords.push(...others);
    const head = `${variable} = ${this.run.path}(`;
    const line = `${head}${keywords.join(", ")})`;
    if (line.length <= Controls.LINE) return line;
    return `${head}\n${keywords.map((each) => `    ${each},\n`).join("")})`;
  }
}
