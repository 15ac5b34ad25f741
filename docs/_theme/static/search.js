"use strict";

// Show results as the reader types: on the search page, or else in a panel under the box.
// Text only ever enters the page through textContent.
(() => {
  const PANEL_RESULTS = 7;
  const MARKS_KEY = "search-marks";
  const siteRoot = new URL("..", document.currentScript.src);
  const input = document.querySelector("form[role=search] input[name=q]");
  const searchPage = document.getElementById("search-results");
  const view = searchPage ?? addPanel();
  let ranker;

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function addPanel() {
    const parts = [element("p", { role: "status" }), element("ul", { className: "search" })];
    // Focusable, so that a click inside it does not count as leaving the form.
    const panel = element("div", { id: "search-panel", hidden: true, tabIndex: -1 }, ...parts);
    input.form.append(panel);
    return panel;
  }

  /** Load the index on first use, by a script tag, which also works from disk. */
  function loadRanker() {
    ranker ??= new Promise((resolve, reject) => {
      const script = element("script", { src: new URL("searchindex.js", siteRoot) });
      script.onload = () => resolve(new SearchRanker(SEARCH_INDEX));
      script.onerror = () => {
        ranker = undefined;
        reject(new Error(`Cannot load ${script.src}`));
      };
      document.head.append(script);
    });
    return ranker;
  }

  function link(page, anchor, textContent) {
    const address = `${page.name}.html${anchor ? `#${anchor}` : ""}`;
    return element("a", { href: searchPage ? address : new URL(address, siteRoot), textContent });
  }

  function resultItem({ page, record, phrases }) {
    const title = record.kind === "section" ? `${page.title} › ${record.title}` : record.title;
    const opener = link(page, record.anchor, title);
    opener.addEventListener("click", () => open(opener, phrases));
    const item = element("li", {}, opener);
    const aliases = record.aliases.filter((alias) => !record.path.endsWith(`.${alias}`));
    if (aliases.length) item.append(" ", element("small", { textContent: `PyTorch: ${aliases.join(", ")}` }));
    item.append(element("p", { textContent: SearchText.excerpt(record.text, phrases) }));
    SearchText.mark(item, phrases);
    return item;
  }

  /** What follows the list: suggestions if it is empty, and a way to the rest if it is cut short. */
  function footer(loaded, query, count) {
    if (query && !count) return loaded.suggest(query).map((page) => link(page, "", page.title));
    if (searchPage || count <= PANEL_RESULTS) return [];
    const href = `${input.form.action}?${new URLSearchParams({ q: query })}`;
    return [element("a", { href, textContent: SEARCH_INDEX.labels.all })];
  }

  async function show() {
    const loaded = await loadRanker();
    const { labels } = SEARCH_INDEX;
    const query = input.value.trim();
    const results = loaded.search(query);
    const shown = searchPage ? results : results.slice(0, PANEL_RESULTS);
    const status = results.length
      ? labels.found.replace("{count}", results.length)
      : labels.nothing.replace("{query}", () => query);
    view.querySelector("ul.search").replaceChildren(...shown.map(resultItem));
    view.querySelector(".search-more")?.remove();
    view.append(element("p", { className: "search-more" }, ...footer(loaded, query, results.length)));
    view.querySelector("[role=status]").textContent = query ? status : "";
    if (searchPage) history.replaceState(null, "", `?${new URLSearchParams({ q: query })}`);
    else view.hidden = !query || !input.form.contains(document.activeElement);
  }

  function closePanel() {
    if (!searchPage) view.hidden = true;
  }

  function markPage(phrases) {
    const main = document.querySelector("main");
    for (const old of main.querySelectorAll("mark.match")) old.replaceWith(...old.childNodes);
    main.normalize();
    SearchText.mark(main, phrases);
  }

  /** The phrases travel in the session's storage, so that a result's address stays fit to share. */
  function open(opener, phrases) {
    closePanel();
    if (opener.pathname === location.pathname && opener.hash) markPage(phrases);
    else sessionStorage.setItem(MARKS_KEY, JSON.stringify({ pathname: opener.pathname, phrases }));
  }

  function markOpenedPage() {
    const marks = JSON.parse(sessionStorage.getItem(MARKS_KEY));
    sessionStorage.removeItem(MARKS_KEY);
    if (marks?.pathname === location.pathname) markPage(marks.phrases);
  }

  function moveFocus(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const stops = [input, ...view.querySelectorAll("a")];
    const at = stops.indexOf(document.activeElement);
    if (!step || at < 0) return;
    event.preventDefault();
    if (view.hidden) show();
    else stops.at((at + step) % stops.length).focus();
  }

  document.addEventListener("keydown", (event) => {
    if (event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
    const isTyping = event.target.closest("input, textarea, select");
    if (event.key === "/" && !isTyping) {
      event.preventDefault();
      input.focus();
      input.select();
    } else if (event.key === "Escape" && !searchPage) {
      if (view.hidden) return markPage([]);
      event.preventDefault();
      input.focus();
      closePanel();
    } else moveFocus(event);
  });

  input.autocomplete = "off";
  input.addEventListener("focus", loadRanker);
  input.addEventListener("input", (event) => event.isComposing || show());
  input.addEventListener("compositionend", show);
  input.addEventListener("click", show);
  input.form.addEventListener("focusout", (event) => input.form.contains(event.relatedTarget) || closePanel());

  if (searchPage) {
    input.value = new URLSearchParams(location.search).get("q") ?? "";
    show();
  } else markOpenedPage();
})();
