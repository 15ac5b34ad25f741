"use strict";

// Read a query: mend its typos, then find its words, its concepts and the names that it may hold.
class SearchQueryReader {
  static MAX_WORDS = 40;
  static MAX_NAME_WORDS = 9;
  // In torch.optim.lr_scheduler.StepLR, only the end says what is wanted.
  static FOREIGN_MODULES = /\b(?<!\b(?:oarlock|ol)\.)(?:torch|paddle|optim|lr_scheduler|optax|keras|F)\.(?:[a-z_]+\.)*(?=\w)/g;

  /** `texts` is everything that can be found; it tells a typo from a word. */
  constructor(vocabulary, texts) {
    const { phrase, stem, words } = SearchText;
    const tokensOf = (text) => phrase(text).split(" ");
    const list = (text) => text.split(",").map((each) => each.trim()).filter(Boolean);
    this.fillers = list(vocabulary.fillers).map(tokensOf);
    this.concepts = Object.values(vocabulary.concepts).map(({ en, zh_CN, pages = [] }) => {
      const wordings = list(`${en},${zh_CN}`);
      const parts = wordings.map((wording) => wording.split(" ").map(tokensOf));
      return { pages, parts, wordings, phrases: [...new Set(wordings.map(phrase))] };
    });
    const wordings = this.concepts.flatMap((each) => each.wordings);
    const known = [...texts, vocabulary.fillers, ...wordings];
    this.hanText = known.flatMap((text) => text.match(/\p{Script=Han}+/gu) ?? []).join(" ");
    this.hanTerms = wordings.filter((each) => /^(\p{Script=Han}{2,} ?)+$/u.test(each)).map(words);
    this.counts = new Map();
    for (const text of known) {
      for (const word of words(text)) this.counts.set(word, (this.counts.get(word) ?? 0) + 1);
    }
    this.stems = new Set([...this.counts.keys()].map(stem));
  }

  isKnown(word) {
    return this.stems.has(SearchText.stem(word));
  }

  /** The words meant by `word`: itself, what it begins, a near miss, or two words run together. */
  mend(word, isBeingTyped) {
    if (this.isKnown(word) || /^\d+$/.test(word)) return [word];
    const allowed = word.length < 4 ? 0 : word.length < 8 ? 1 : 2;
    const cost = (known) => {
      if (known.startsWith(word) && (isBeingTyped || word.length > 4)) return 0.5;
      return Math.abs(known.length - word.length) > allowed ? Infinity : SearchText.distance(word, known);
    };
    const [nearest] = [...this.counts]
      .map(([known, count]) => ({ known, count, cost: cost(known) + (known[0] === word[0] ? 0 : 0.25) }))
      .filter((each) => each.cost < Math.max(allowed + 0.5, 1))
      .sort((a, b) => a.cost - b.cost || b.count - a.count);
    if (nearest) return [nearest.known];
    for (let cut = word.length - 2; cut >= 3; cut--) {
      const halves = [word.slice(0, cut), word.slice(cut)];
      if (halves.every((half) => this.counts.has(half))) return halves;
    }
    return [word];
  }

  /** Replace a character that makes no word with its neighbours, if another there completes a term. */
  mendHan(word, at, words) {
    const isFiller = this.fillers.some((filler) => filler.join("") === word);
    const pairs = [words[at - 1] + word, word + words[at + 1]];
    if (isFiller || pairs.some((pair) => this.hanText.includes(pair))) return word;
    // A character that the site uses is more likely meant, so more of a term must stand around it.
    const shortest = this.hanText.includes(word) ? 4 : 3;
    for (const term of this.hanTerms.filter((each) => each.length >= shortest)) {
      const wrong = term.findIndex((_, place) => term.every((each, i) => i === place || each === words[at - place + i]));
      if (wrong >= 0) return term[wrong];
    }
    return word;
  }

  mendedWords(query) {
    const { splitCamelCase, words } = SearchText;
    const typed = query.replace(SearchQueryReader.FOREIGN_MODULES, "").replace(/[A-Za-z\d]+/g, (name) => {
      const parts = splitCamelCase(name);
      const lower = name.toLowerCase();
      const isNewName = parts !== name && !this.isKnown(lower) && words(parts).every((part) => this.isKnown(part));
      return isNewName ? parts : name;
    });
    const found = words(typed).slice(0, SearchQueryReader.MAX_WORDS);
    return found.flatMap((word, i) =>
      SearchText.isHan(word) ? this.mendHan(word, i, found) : this.mend(word, i === found.length - 1),
    );
  }

  /** Each concept with a wording whose parts all occur, in any order, and the tokens that they cover. */
  conceptsIn(tokens) {
    const cover = (part) => SearchText.positions(tokens, part).slice(0, 1).flatMap((at) => part.map((_, i) => at + i));
    const found = this.concepts.flatMap((concept) => {
      const wordings = concept.parts.filter((parts) => parts.every((part) => cover(part).length));
      const [longest] = wordings.sort((a, b) => b.flat().length - a.flat().length);
      return longest ? [{ ...concept, parts: longest.map((part) => part.join(" ")), covered: longest.flatMap(cover) }] : [];
    });
    const holds = (outer, inner) => outer.length > inner.length && inner.every((at) => outer.includes(at));
    return found.map((each) => ({ ...each, isWithinAnother: found.some((other) => holds(other.covered, each.covered)) }));
  }

  /** The phrases to look for, and how much each counts. Chinese is looked for two characters at a time. */
  termsIn(tokens, isFiller) {
    const { isHan } = SearchText;
    const isContent = (i) => i in tokens && !isFiller[i];
    const isHanContent = (i) => isContent(i) && isHan(tokens[i]);
    const terms = new Map();
    for (const [i, token] of tokens.entries()) {
      if (!isContent(i)) continue;
      if (!isHan(token)) terms.set(token, 1);
      else if (!isHanContent(i - 1) && !isHanContent(i + 1)) terms.set(token, 0.3);
      if (isContent(i + 1)) terms.set(`${token} ${tokens[i + 1]}`, isHan(token) ? 0.6 : 0.4);
    }
    return terms;
  }

  /** Each run of words as one name, with the share of the query that it takes up. */
  namesIn(words, isFiller) {
    const size = (start, end) => words.slice(start, end).filter((_, i) => !isFiller[start + i]).length;
    const names = new Map();
    for (const start of words.keys()) {
      const last = Math.min(words.length, start + SearchQueryReader.MAX_NAME_WORDS);
      for (let end = start + 1; end <= last; end++) {
        const run = words.slice(start, end);
        const share = size(start, end) / size(0);
        if (share) names.set(run.join(""), { share, isWhole: run.length === words.length });
      }
    }
    return names;
  }

  read(query) {
    const words = this.mendedWords(query.normalize("NFKC"));
    const tokens = words.map(SearchText.stem);
    const concepts = this.conceptsIn(tokens);
    const isFiller = tokens.map(() => false);
    for (const filler of this.fillers) {
      for (const at of SearchText.positions(tokens, filler)) isFiller.fill(true, at, at + filler.length);
    }
    // A character that is filler alone may belong to a term, and a query of fillers is taken at its word.
    for (const at of concepts.flatMap((each) => each.covered)) isFiller[at] &&= !SearchText.isHan(tokens[at]);
    if (isFiller.every(Boolean)) isFiller.fill(false);
    return { concepts, terms: this.termsIn(tokens, isFiller), names: this.namesIn(words, isFiller) };
  }
}
