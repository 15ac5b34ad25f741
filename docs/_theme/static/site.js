"use strict";

const root = document.documentElement;

document.getElementById("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});

const pages = document.getElementById("pages");
function showCurrentPage() {
  pages.scrollTop = (pages.querySelector("a.current")?.offsetTop ?? 0) - pages.clientHeight / 2;
}
pages.addEventListener("toggle", showCurrentPage);
showCurrentPage();

const outline = document.getElementById("outline");
outline?.addEventListener("click", ({ target }) => target.closest("a") && outline.togglePopover(false));

// Both languages have the same anchors, so a place is an anchor and a share of the way to the next.
const main = document.querySelector("main");
const anchors = [main, ...main.querySelectorAll(":is(section, dt, .rubric, .definition)[id]")];
const distanceTo = (element) => element.getBoundingClientRect().top - parseFloat(getComputedStyle(main).scrollMarginTop);

function lengthOf(anchor) {
  const next = anchors[anchors.indexOf(anchor) + 1];
  const end = next ? next.getBoundingClientRect().top : main.getBoundingClientRect().bottom;
  return Math.max(1, end - anchor.getBoundingClientRect().top);
}

function leavePlace({ currentTarget: link }) {
  const anchor = anchors.findLast((each) => distanceTo(each) < 2);
  const target = document.querySelector(":target");
  const isTargetNear = target && Math.abs(distanceTo(target)) < innerHeight / 2;
  link.search = location.search;
  link.hash = (isTargetNear ? target : anchor)?.id ?? "";
  if (!anchor) return;
  const share = -distanceTo(anchor) / lengthOf(anchor);
  sessionStorage.setItem("place", JSON.stringify({ url: link.href, id: anchor.id, share }));
}

async function returnToPlace() {
  const place = JSON.parse(sessionStorage.getItem("place"));
  if (place?.url !== location.href) return;
  // Formulas change the height of the page as they are typeset.
  await window.MathJax?.startup?.promise;
  const anchor = document.getElementById(place.id);
  if (anchor) scrollBy(0, distanceTo(anchor) + place.share * lengthOf(anchor));
  sessionStorage.removeItem("place");
}

for (const type of ["click", "auxclick", "contextmenu"]) {
  document.getElementById("language").addEventListener(type, leavePlace);
}
addEventListener("load", returnToPlace);

// At Python's prompt a blank line ends a block, so one must follow it and none may stand inside.
function asTyped(statement) {
  const lines = statement.split("\n").map((line) => line.slice(">>> ".length));
  const code = lines.filter((line) => line.trim()).join("\n");
  const isBlock = /^(@|(async|class|def|for|if|match|try|while|with)\b)/m.test(code);
  return code + (isBlock ? "\n\n" : "\n");
}

function withoutPrompts(text) {
  if (text.startsWith(">>> ")) return text.match(/^>>> .*(\n\.\.\.( .*)?$)*/gm).map(asTyped).join("");
  if (text.startsWith("$ ")) return text.match(/(?<=^\$ )(.*\\\n)*.*/gm).join("\n");
  return text;
}

for (const block of document.querySelectorAll(".highlight pre")) {
  const button = document.createElement("button");
  button.className = "copy";
  button.textContent = document.body.dataset.copy;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(withoutPrompts(block.textContent));
    button.textContent = document.body.dataset.copied;
    setTimeout(() => (button.textContent = document.body.dataset.copy), 1500);
  });
  block.after(button);
}

// Whatever may scroll sideways must be reachable from the keyboard.
for (const box of document.querySelectorAll("pre, div.math, main table")) box.tabIndex = 0;

for (const table of document.querySelectorAll("main table")) {
  const cue = document.createElement("p");
  cue.className = "more-columns";
  cue.textContent = document.body.dataset.more;
  table.before(cue);
  const update = () => {
    cue.hidden = table.scrollWidth <= table.clientWidth + 1;
    table.classList.toggle("cut-off", table.scrollLeft + table.clientWidth + 1 < table.scrollWidth);
  };
  update();
  table.addEventListener("scroll", update);
  new ResizeObserver(update).observe(table);
}
