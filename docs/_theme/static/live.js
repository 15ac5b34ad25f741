"use strict";

// Redraw the figures of docs/_ext/live.py whenever a control changes.
(() => {
  const DIVERGED = 1e3;
  const ARROWS = { ArrowLeft: [-0.1, 0], ArrowRight: [0.1, 0], ArrowUp: [0, 0.1], ArrowDown: [0, -0.1] };

  const fill = (text, fields) => text.replace(/\{(\w+)\}/g, (_, name) => fields[name]);

  function short(number) {
    const rounded = Number(number.toPrecision(3));
    const isExtreme = rounded !== 0 && (rounded < 1e-3 || rounded >= 1e5);
    return isExtreme ? rounded.toExponential() : String(rounded);
  }

  // Points are drawn in the data's own units, and this maps them to the frame.
  function transform({ left, top, width, height, x_range: [xLow, xHigh], y_range: [yLow, yHigh] }) {
    const scale = `${width / (xHigh - xLow)} ${-height / (yHigh - yLow)}`;
    return `translate(${left} ${top}) scale(${scale}) translate(${-xLow} ${-yHigh})`;
  }

  // The axis ends at a round number, so that it holds still under small changes.
  function roundUp(value) {
    const unit = 10 ** Math.floor(Math.log10(value || 1));
    return unit * [1, 2, 5, 10].find((digit) => digit * unit * 1.001 >= value);
  }

  function schedule(figure, { epochs, frame }, [controls]) {
    const line = figure.querySelector(".data");
    const levels = figure.querySelectorAll(".level");
    return () => {
      const scope = controls.scope();
      const rateAt = (t) => Trees.run(controls.run.program, { ...scope, t })["\\eta_t"];
      const rates = Array.from({ length: epochs }, (_, t) => rateAt(t));
      const top = roundUp(Math.max(...rates));
      line.setAttribute("points", rates.map((rate, t) => [t, rate]).join(" "));
      line.setAttribute("transform", transform({ ...frame, y_range: [0, top] }));
      levels.forEach((label, i) => (label.textContent = short((top * i) / (levels.length - 1))));
      figure.querySelector(".call").textContent = controls.call("scheduler");
    };
  }

  function descend(controls, problem, start, steps) {
    const { firstState, program, readsPastGradients } = controls.run;
    const scope = Trees.run(firstState, { ...controls.scope(), p: start });
    const path = [start];
    const gradients = [];
    for (let t = 1; t <= steps; t++) {
      const [x, y] = scope.p;
      gradients[t] = problem.gradient.map((slope) => Trees.evaluate(slope, { x, y }));
      Trees.run(program, Object.assign(scope, { t, g: readsPastGradients ? gradients : gradients[t] }));
      if (!(Math.hypot(...scope.p) < DIVERGED)) break;
      path.push(scope.p);
    }
    return path;
  }

  const optimizerCall = (controls) => controls.call("opt", "parameters=[w]");

  function script(shown, problem, start, steps) {
    const runs = shown.map((controls) => `w = np.array([${start.join(", ")}])
${optimizerCall(controls)}
paths["${controls.run.name}"] = descend(opt, w)`);
    return `import numpy as np
import oarlock as ol

def gradient(x, y):  # ${problem.lossCode}
    return np.array([${problem.gradientCode.join(", ")}])

def descend(opt, w):
    path = [w.copy()]
    for step in range(${steps}):
        opt.apply_gradients([(w, gradient(*w))])
        if np.linalg.norm(w) >= ${DIVERGED}:
            break
        path.append(w.copy())
    return np.array(path)

paths = {}
${runs.join("\n\n")}`;
  }

  // Call `move` with each point to which the reader drags, taps or steers the start.
  function watchStart(plane, frame, current, move) {
    const handle = plane.querySelector(".start");
    const [xLow, xHigh] = frame.x_range;
    const [yLow, yHigh] = frame.y_range;
    // Odd hundredths are short to print and never zero, where Lamb departs from its formula.
    const snap = (value, low, high) =>
      (2 * Math.floor(50 * Math.min(Math.max(value, low + 0.15), high - 0.15)) + 1) / 100;
    const moveTo = (x, y) => move([snap(x, xLow, xHigh), snap(y, yLow, yHigh)]);
    const follow = ({ clientX, clientY }) => {
      const box = plane.getBoundingClientRect();
      const x = xLow + ((xHigh - xLow) * (clientX - box.left)) / box.width;
      const y = yHigh - ((yHigh - yLow) * (clientY - box.top)) / box.height;
      moveTo(x, y);
    };
    plane.querySelector("svg").addEventListener("click", follow);
    handle.addEventListener("pointerdown", (event) => handle.setPointerCapture(event.pointerId));
    handle.addEventListener("pointermove", (event) => {
      if (handle.hasPointerCapture(event.pointerId)) follow(event);
    });
    handle.addEventListener("keydown", (event) => {
      if (!(event.key in ARROWS) || event.altKey || event.metaKey) return;
      event.preventDefault();
      const [x, y] = current();
      const [right, up] = ARROWS[event.key];
      moveTo(x + right, y + up);
    });
  }

  function placeStart(handle, { x_range: [xLow, xHigh], y_range: [yLow, yHigh] }, [x, y], label) {
    handle.style.left = `${(100 * (x - xLow)) / (xHigh - xLow)}%`;
    handle.style.top = `${(100 * (yHigh - y)) / (yHigh - yLow)}%`;
    handle.ariaLabel = fill(label, { x, y });
  }

  function drawPath({ name, style = "" }, path, frame) {
    const dots = path.map((point) => `M${point}h0`).join("");
    return `<g class="path ${style}" data-name="${name}" transform="${transform(frame)}">
      <polyline class="data" points="${path.join(" ")}"/><path class="steps" d="${dots}"/></g>`;
  }

  function outcome({ name, style }, path, problem, { steps, words }) {
    const [x, y] = path.at(-1);
    const loss = short(Trees.evaluate(problem.loss, { x, y }));
    const sentence = path.length > steps ? words.loss : words.diverged;
    const label = document.createElement("span");
    label.textContent = fill(sentence, { name, loss, step: path.length });
    if (style) label.className = `key ${style}`;
    return label;
  }

  function descent(figure, data, runs) {
    const { frame, steps } = data;
    const plane = figure.querySelector(".plane");
    let start = data.start;

    function draw() {
      const chosen = figure.querySelector(".problem").selectedIndex;
      const problem = data.problems[chosen];
      const shown = runs.filter((controls) => controls.isShown);
      const outcomes = [];
      plane.querySelectorAll(".surface").forEach((each, i) => each.toggleAttribute("hidden", i !== chosen));
      plane.querySelectorAll(".path").forEach((each) => each.remove());
      for (const controls of shown) {
        const path = descend(controls, problem, start, steps);
        plane.querySelector("svg").insertAdjacentHTML("beforeend", drawPath(controls.run, path, frame));
        outcomes.push(outcome(controls.run, path, problem, data));
      }
      placeStart(plane.querySelector(".start"), frame, start, data.words.start);
      figure.querySelector(".outcome").replaceChildren(...outcomes);
      figure.querySelector(".call").textContent = shown.map(optimizerCall).join("\n");
      figure.querySelector(".script").textContent = script(shown, problem, start, steps);
    }

    watchStart(plane, frame, () => start, (point) => {
      start = point;
      draw();
    });
    return draw;
  }

  for (const figure of document.querySelectorAll(".live")) {
    const data = JSON.parse(figure.dataset.live);
    const elements = figure.querySelectorAll(".run");
    const runs = data.runs.map((run, i) => new Controls(run, elements[i]));
    const draw = { schedule, descent }[data.kind](figure, data, runs);
    figure.addEventListener("input", draw);
    draw();
    figure.classList.add("ready");
  }
})();
