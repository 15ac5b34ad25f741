"use strict";

// Rank the pages for a query, and choose the record of each at which its result opens.
class SearchRanker {
  static KIND_WEIGHTS = { page: 1, section: 0.9, member: 0.65, parameter: 0.5 };
  static FIELD_WEIGHTS = { title: 2.4, summary: 1, keywords: 0.7, text: 1.6, code: 0.4 };
  // These mention everything, and other pages explain it.
  static PAGE_WEIGHTS = {
    "api/index": 0.5, "api/oarlock.paddle": 0.7, "api/oarlock.torch": 0.7,
    changelog: 0.55, contributing: 0.75, performance: 0.85,
  };
  static SYNONYM_WEIGHT = 0.5;
  static HOME_WEIGHT = 4;
  static WHOLE_NAME_SCORE = 60;
  static PART_NAME_SCORE = 22;
  static STARTING_PAGES = ["quickstart", "guides/index", "api/index"];

  constructor({ pages, vocabulary }) {
    this.pages = Object.entries(pages).map(([name, records]) => ({
      name,
      title: records[0].title,
      records: records.map((record) => SearchRanker.prepare(record, name)),
    }));
    this.records = this.pages.flatMap((page) => page.records);
    this.found = new Map();
    const texts = this.records.flatMap((record) => [...Object.values(record.sources), ...record.aliases]);
    this.reader = new SearchQueryReader(vocabulary, texts);
    this.names = Map.groupBy(this.records.flatMap(SearchRanker.namesOf), (name) => name.key);
  }

  static prepare(found, pageName) {
    const { phrase, splitCamelCase } = SearchText;
    const record = { anchor: "", path: "", text: [], code: "", keywords: "", aliases: [], pageName, ...found };
    const heading = ["page", "section"].includes(record.kind) ? record.title : record.path.split(".").pop();
    // Addresses are English in every language.
    const address = record.path ? "" : record.anchor || pageName.split("/").pop();
    record.sources = record.inherited ? {} : {
      title: [...new Set([heading, splitCamelCase(heading)])].join(" "),
      summary: record.text[0] ?? "",
      keywords: [record.keywords, address, ...record.aliases.map(splitCamelCase)].join(" "),
      text: record.text.join(" "),
      code: record.code,
    };
    record.fields = Object.entries(record.sources).map(([name, text]) => ({ name, tokens: ` ${phrase(text)} ` }));
    return record;
  }

  /** Every tail of a record's dotted name, under our last part and under PyTorch's. */
  static namesOf(record) {
    if (!record.path) return [];
    const owners = record.path.split(".");
    const own = owners.pop();
    return [own, ...record.aliases].flatMap((last) =>
      [...owners, last].map((_, start, parts) => {
        const written = parts.slice(start).join(".");
        const isBare = start === owners.length;
        // A name such as "mean" or "Linear" may be only a word of the sentence.
        const isPlainWord = /^[a-z]+$/.test(written) || (/^[A-Z][a-z]+$/.test(written) && !record.aliases.length);
        let weight = last === own ? 1 : 0.9;
        if (isBare) weight *= SearchRanker.KIND_WEIGHTS[record.kind];
        else if (record.kind === "parameter") weight *= 0.95;
        if (isBare && record.inherited) weight *= 0.1;
        if (isPlainWord && record.kind === "parameter") weight *= 0.4;
        // Underscores tell adam_ from Adam, and the parameter learning_rate from the subject.
        const telltale = written.match(/[a-z]+_\b/)?.[0] ?? (isBare && written.includes("_") ? "_" : "");
        return { key: SearchText.words(written).join(""), record, weight, isPlainWord, telltale };
      }),
    );
  }

  /** How well a record matches any of the phrases; repeats add less and less, as in BM25. */
  static strength(record, phrases) {
    let total = 0;
    for (const { name, tokens } of record.fields) {
      const count = phrases.reduce((sum, each) => sum + tokens.split(` ${each} `).length - 1, 0);
      const damping = name === "title" ? tokens.length / 50 : 0.4 + tokens.length / 900;
      total += (SearchRanker.FIELD_WEIGHTS[name] * count) / (count + damping);
    }
    return total * SearchRanker.KIND_WEIGHTS[record.kind];
  }

  recordsWith(phrase) {
    if (!this.found.has(phrase)) {
      const needle = ` ${phrase} `;
      this.found.set(phrase, this.records.filter(({ fields }) => fields.some(({ tokens }) => tokens.includes(needle))));
    }
    return this.found.get(phrase);
  }

  /** The inverse document frequency of what these records have in common. */
  rarity(records) {
    const pageCount = new Set(records.map((record) => record.pageName)).size;
    return Math.log(1 + (this.pages.length - pageCount + 0.5) / (pageCount + 2));
  }

  /** Each kind of evidence is a map from records to scores. This one is for phrases in their text. */
  textEvidence(phrases, weight) {
    const records = [...new Set(phrases.flatMap((each) => this.recordsWith(each)))];
    const rarity = this.rarity(records);
    return new Map(records.map((record) => [record, weight * rarity * SearchRanker.strength(record, phrases)]));
  }

  /** The pages that the vocabulary gives for a concept. Common words say less about what is wanted. */
  homeEvidence({ pages, parts }, weight) {
    const holders = parts.map((part) => this.recordsWith(part)).reduce((a, b) => a.filter((each) => b.includes(each)));
    const rarity = Math.min(3, this.rarity(holders));
    const homes = pages.map((address) => this.recordAt(address));
    return new Map(homes.map((record, i) => [record, weight * SearchRanker.HOME_WEIGHT * rarity * 0.8 ** i]));
  }

  recordAt(address) {
    const [name, anchor = ""] = address.split("#");
    const records = this.pages.find((page) => page.name === name)?.records;
    return records?.find((record) => record.anchor === anchor) ?? records?.[0];
  }

  nameEvidence(matches, query) {
    const typed = query.normalize("NFKC").toLowerCase();
    const scores = new Map();
    const crowds = Map.groupBy(matches.filter(({ record }) => !record.inherited), ({ key }) => key);
    for (const { key, record, weight, isPlainWord, telltale, share, isWhole } of matches) {
      const crowding = (crowds.get(key)?.length ?? 1) ** 0.25;
      // The more else a query says, the less a name in it decides the answer.
      const inPart = isPlainWord && share < 1 ? 0 : (SearchRanker.PART_NAME_SCORE * 1.5 * share ** 0.8) / crowding;
      const score = weight * (isWhole ? SearchRanker.WHOLE_NAME_SCORE : inPart) * (typed.includes(telltale) ? 1 : 0.15);
      scores.set(record, Math.max(score, scores.get(record) ?? 0));
    }
    return scores;
  }

  /** Half of a page's score is its best record's, and half is the best that any record does on each count. */
  static judge(page, evidence) {
    const totals = page.records.map((record) => evidence.reduce((sum, each) => sum + (each.get(record) ?? 0), 0));
    const best = Math.max(...totals);
    const spread = evidence.reduce((sum, each) => sum + Math.max(...page.records.map((r) => each.get(r) ?? 0)), 0);
    const score = ((best + spread) / 2) * (SearchRanker.PAGE_WEIGHTS[page.name] ?? 1);
    // The top of a page touches on all of it, so a part that matches nearly as well is the better place.
    const fits = totals.with(0, totals[0] * 0.7);
    return { page, record: page.records[fits.indexOf(Math.max(...fits))], score };
  }

  /** The results, best first, and the phrases to highlight in them. */
  search(query) {
    const { concepts, terms, names } = this.reader.read(query);
    const matches = [...names].flatMap(([key, run]) => (this.names.get(key) ?? []).map((name) => ({ ...name, ...run })));
    const evidence = [this.nameEvidence(matches, query)];
    for (const [term, weight] of terms) evidence.push(this.textEvidence([term], weight));
    for (const concept of concepts) {
      const weight = concept.isWithinAnother ? 0.25 : 1;
      evidence.push(this.textEvidence(concept.phrases, weight * SearchRanker.SYNONYM_WEIGHT));
      evidence.push(this.homeEvidence(concept, weight));
    }
    const judged = this.pages.map((page) => SearchRanker.judge(page, evidence)).sort((a, b) => b.score - a.score);
    const results = judged.filter(({ score }) => score > judged[0].score / 40);
    const synonyms = concepts.filter((each) => !each.isWithinAnother).flatMap((each) => each.phrases);
    const exactNames = matches.filter((name) => name.isWhole).sort((a, b) => b.weight - a.weight);
    for (const result of results) {
      const exact = exactNames.find((name) => name.record.pageName === result.page.name);
      const record = exact?.record ?? result.record;
      result.record = record;
      const named = matches.some((match) => match.record === record) ? [record.path.split(".").pop()] : [];
      const typed = [...terms.keys(), ...named.map(SearchText.phrase)];
      const isWorded = SearchRanker.strength(record, typed) > 0 || named.length;
      result.phrases = isWorded ? typed : [...typed, ...synonyms];
    }
    return results;
  }

  /** For a query with no result: the pages whose titles are least unlike it, then places to start. */
  suggest(query) {
    const typed = SearchText.words(query).join("").slice(0, 40);
    const unlikeness = ({ title }) =>
      SearchText.distance(typed, title.toLowerCase()) / Math.max(typed.length, title.length);
    const near = this.pages.filter((page) => unlikeness(page) <= 0.5).sort((a, b) => unlikeness(a) - unlikeness(b));
    const starts = this.pages.filter((page) => SearchRanker.STARTING_PAGES.includes(page.name));
    return [...new Set([...near.slice(0, 3), ...starts])];
  }
}
