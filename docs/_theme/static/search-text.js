"use strict";

// Reduce text to tokens that ignore case, width, endings and spelling, and mark phrases in it.
// A token is the stem of a word or one Chinese character. A phrase is tokens joined by spaces.
const SearchText = (() => {
  const TOKEN = /\p{Script=Han}|[\p{Script=Latin}\p{Script=Greek}\p{Nd}]+/gu;
  const STEMMING = [
    [/(?<=.{3})([iy])s(?=(e[drs]?|ers|ing|ations?)$)/, "$1z"],
    [/(?<=.{3})our/, "or"],
    [/(?<=.{3})tre(?=[sd]?$)/, "ter"],
    [/(?<=.{2})ie[sd]$/, "y"],
    [/(?<=.[^s])s$/, ""],
    [/(?<=.{5})at(ion|ing|ed?)$|(?<=.{4})er$|(?<=.{3})(ing|(?<!e)ed|e)$/, ""],
    [/(?<=.{2})([a-z])\1$/, "$1"],
  ];
  const stems = new Map();

  function stem(word) {
    if (!stems.has(word)) {
      stems.set(word, STEMMING.reduce((text, [ending, plain]) => text.replace(ending, plain), word));
    }
    return stems.get(word);
  }

  const fold = (text) => text.normalize("NFKC").toLowerCase();
  const isHan = (text) => /\p{Script=Han}/u.test(text);
  const words = (text) => fold(text).match(TOKEN) ?? [];
  const phrase = (text) => words(text).map(stem).join(" ");
  const splitCamelCase = (text) => text.replace(/(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])/g, " ");

  /** The positions at which the tokens of `part` follow one another in `tokens`. */
  function positions(tokens, part) {
    return [...tokens.keys()].filter((start) => part.every((token, i) => tokens[start + i] === token));
  }

  /** Edits from one word to the other; a swap of two neighbours is one edit. */
  function distance(a, b) {
    const rows = [[...Array(b.length + 1).keys()]];
    for (let i = 1; i <= a.length; i++) {
      const row = (rows[i] = [i]);
      for (let j = 1; j <= b.length; j++) {
        const replaced = rows[i - 1][j - 1] + Number(a[i - 1] !== b[j - 1]);
        const isSwap = i > 1 && j > 1 && a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1];
        const swapped = isSwap ? rows[i - 2][j - 2] + 1 : Infinity;
        row[j] = Math.min(rows[i - 1][j] + 1, row[j - 1] + 1, replaced, swapped);
      }
    }
    return rows[a.length][b.length];
  }

  /** The spans of `text` that hold one of the phrases, in order and merged where they touch. */
  function spans(text, phrases) {
    const found = [...text.matchAll(TOKEN)];
    const tokens = found.map(([word]) => stem(fold(word)));
    const marked = new Set();
    for (const part of phrases.map((each) => each.split(" "))) {
      for (const start of positions(tokens, part)) part.forEach((_, i) => marked.add(start + i));
    }
    const merged = [];
    for (const [i, token] of found.entries()) {
      if (!marked.has(i)) continue;
      const last = merged.at(-1);
      const end = token.index + token[0].length;
      if (last && /^[ _.-]?$/.test(text.slice(last.end, token.index))) last.end = end;
      else merged.push({ start: token.index, end });
    }
    return merged;
  }

  /** Wrap each match under `element` in a <mark>, and leave formulas and pictures alone. */
  function mark(element, phrases) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    const texts = [];
    while (walker.nextNode()) texts.push(walker.currentNode);
    for (const node of texts) {
      if (node.parentElement.closest(".math, svg, script, style, select, textarea, button")) continue;
      for (const { start, end } of spans(node.data, phrases).reverse()) {
        const range = new Range();
        range.setStart(node, start);
        range.setEnd(node, end);
        range.surroundContents(Object.assign(document.createElement("mark"), { className: "match" }));
      }
    }
  }

  /** About two lines of the paragraph that matches best, cut between words. */
  function excerpt(paragraphs, phrases) {
    const matches = (text) => phrases.filter((each) => ` ${phrase(text)} `.includes(` ${each} `)).length;
    const text = paragraphs.reduce((best, each) => (matches(each) > matches(best) ? each : best), paragraphs[0] ?? "");
    const length = isHan(text) ? 100 : 190;
    if (text.length <= length) return text;
    const first = spans(text, phrases)[0]?.start ?? 0;
    const breaks = [...text.matchAll(/[\s\u3001\u3002\uff0c\uff1a\uff1b]+/g)].map((gap) => gap.index + gap[0].length);
    const start = first < length / 2 ? 0 : (breaks.findLast((at) => at <= first - length / 5) ?? 0);
    const end = breaks.find((at) => at >= Math.max(start + length, first + 1)) ?? text.length;
    return `${start ? "…" : ""}${text.slice(start, end).trim()}${end < text.length ? "…" : ""}`;
  }

  return { distance, excerpt, isHan, mark, phrase, positions, splitCamelCase, stem, words };
})();
