"use strict";

const query = new URLSearchParams(location.search).get("q")?.trim() ?? "";
const count = (text, term) => text.toLowerCase().split(term).length - 1;
const isHan = (term) => /\p{Script=Han}/u.test(term);

// Terms match as substrings, so Chinese needs no word list and English only loses its endings.
function termsOf(text) {
  const words = text.toLowerCase().replace(/^ol\./, "").match(/\p{Script=Han}+|\w+/gu) ?? [];
  return words.map((word) => word.replace(/(?<=^[a-z]{4,})(?:(?<=(.))\1)?(?:ing|ed|e?s)$/, ""));
}

// A Chinese phrase that occurs nowhere is tried again as its words.
function splitPhrase(term) {
  if (!isHan(term) || PAGES.some((page) => count(page.text, term))) return [term];
  return Array.from(new Intl.Segmenter("zh", { granularity: "word" }).segment(term), (s) => s.segment);
}

function score(page, terms) {
  const name = page.title.toLowerCase().split(".").pop();
  let total = name === query.toLowerCase().split(".").pop() ? 100 : 0;
  if (page.arguments.split(" ").includes(query)) total += 4;
  for (const term of terms) {
    const hits = count(page.text, term);
    if (!hits && !count(page.title + page.url, term)) return 0;
    if (count(page.title, term)) total += 8 + (12 * term.length) / page.title.length;
    if (count(page.summary, term)) total += 6;
    if (count(page.headings, term)) total += 4;
    total += 0.1 + (6 * hits) / (hits + 1 + page.text.length / 1000);
  }
  if (terms.length > 1 && count(page.text, query.toLowerCase())) total *= 1.5;
  if (terms.length > 1 && count(page.summary, query.toLowerCase())) total *= 1.5;
  return page.url.includes("#") ? 0.8 * total : total;
}

function excerpt(page, [term]) {
  const at = page.text.toLowerCase().indexOf(term);
  if (at < 0 || count(page.title + page.summary, term)) return page.summary;
  return `…${page.text.slice(Math.max(0, at - 50), at + 110)}…`;
}

const terms = termsOf(query).flatMap(splitPhrase);
const results = PAGES.map((page) => ({ page, score: score(page, terms) }))
  .filter((result) => terms.length && result.score)
  .sort((a, b) => b.score - a.score);

for (const { page } of results) {
  const item = document.createElement("li");
  item.append(
    Object.assign(document.createElement("a"), { href: page.url, textContent: page.title }),
    Object.assign(document.createElement("p"), { textContent: excerpt(page, terms) }),
  );
  document.querySelector("ul.search").append(item);
}
const summary = document.getElementById("search-status");
summary.textContent = summary.dataset.found.replace("{count}", results.length);
document.querySelector("input[name=q]").value = query;
