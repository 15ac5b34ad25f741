"use strict";

const root = document.documentElement;

document.getElementById("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});

document.getElementById("menu").addEventListener("click", ({ currentTarget: button }) => {
  button.ariaExpanded = document.body.classList.toggle("menu-open");
});

// The other language has the same anchors, so the switch keeps the reader's place.
const language = document.getElementById("language");
const keepPlace = () => Object.assign(language, { hash: location.hash, search: location.search });
addEventListener("hashchange", keepPlace);
keepPlace();

const pages = document.getElementById("pages");
pages.scrollTop = (pages.querySelector("a.current")?.offsetTop ?? 0) - pages.clientHeight / 2;

function withoutPrompts(text) {
  const typed = text.match(/^(>>>|\.\.\.|\$)( .*)?$/gm);
  return /^(>>>|\$) /.test(text) ? typed.map((line) => line.replace(/^\S+ ?/, "")).join("\n") : text;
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
