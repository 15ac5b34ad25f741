"use strict";

// Execute the expression trees of doctests/trees.py. A value is a number or an array of numbers.
const Trees = (() => {
  const { abs, ceil, cos, exp, floor, log, max, min, sign, sqrt } = Math;
  const operations = {
    "+": (a, b) => a + b,
    "-": (a, b) => a - b,
    "*": (a, b) => a * b,
    "/": (a, b) => a / b,
    "%": (a, b) => a - b * floor(a / b),
    "**": (a, b) => a ** b,
    "<": (a, b) => a < b,
    ">": (a, b) => a > b,
    "==": (a, b) => a === b,
    "!=": (a, b) => a !== b,
    "<=": (a, b) => a <= b,
    ">=": (a, b) => a >= b,
    and: (a, b) => Boolean(a && b),
    or: (a, b) => Boolean(a || b),
    not: (a) => !a,
    if: (condition, value, otherwise) => (condition ? value : otherwise),
    undefined: () => NaN,
    infinity: () => Infinity,
    negative: (a) => -a,
    clip: (a, low, high) => min(max(a, low), high),
    abs, ceil, cos, exp, floor, log, max, min, sign, sqrt,
  };

  function elementwise(operation, values) {
    const apply = (numbers) => Number(operations[operation](...numbers));
    const vector = values.find(Array.isArray);
    if (!vector) return apply(values);
    return vector.map((_, i) => apply(values.map((each) => (Array.isArray(each) ? each[i] : each))));
  }

  function series(operation, empty, [index, first, last, term], scope) {
    const inner = { ...scope };
    const end = evaluate(last, scope);
    let total = empty;
    for (inner[index] = evaluate(first, scope); inner[index] <= end; inner[index]++) {
      total = elementwise(operation, [total, evaluate(term, inner)]);
    }
    return total;
  }

  const elements = (tree, scope) => [evaluate(tree, scope)].flat();
  const total = (numbers) => numbers.reduce((a, b) => a + b);
  const mean = (numbers) => total(numbers) / numbers.length;

  // The weights of a picture are a vector, which counts as one row.
  const forms = {
    default: ([name, value], scope) => scope[name] ?? evaluate(value, scope),
    length: ([name], scope) => scope[name].length,
    item: ([name, index], scope) => scope[name][evaluate(index, scope)],
    call: ([name, value], scope) =>
      evaluate(scope[name].body, { [scope[name].argument]: evaluate(value, scope) }),
    norm: ([vector], scope) => Math.hypot(...elements(vector, scope)),
    total: ([vector], scope) => total(elements(vector, scope)),
    mean: ([vector], scope) => mean(elements(vector, scope)),
    "row mean": ([vector], scope) => mean(elements(vector, scope)),
    "column mean": ([vector], scope) => evaluate(vector, scope),
    ndim: ([vector], scope) => Number(Array.isArray(evaluate(vector, scope))),
    rms: ([vector], scope) => sqrt(mean(elements(vector, scope).map((each) => each * each))),
    sum: (operands, scope) => series("+", 0, operands, scope),
    product: (operands, scope) => series("*", 1, operands, scope),
  };

  function evaluate(tree, scope) {
    if (typeof tree === "number") return tree;
    if (typeof tree === "string") return scope[tree];
    const [operation, ...operands] = tree;
    if (operation in forms) return forms[operation](operands, scope);
    return elementwise(operation, operands.map((each) => evaluate(each, scope)));
  }

  function run(program, scope) {
    for (const [name, tree] of program) scope[name] = evaluate(tree, scope);
    return scope;
  }

  return { evaluate, run };
})();
