// The rankings of one query. They wrap into rows, so that neither a screen nor a printer clips any.

const describeFallback = (query, system) => (query.fallbackSystems.includes(system) ? "fell back here" : "");

// `order` holds the indexes of the systems.
function renderRankings(query, order) {
  const createNotice = (subject) => createElement("p", { className: "notice" }, `${subject} left out to keep the file small.`);
  const elements = [
    createElement("h3", { dir: "auto" }, query.text),
    createElement("p", { className: "legend" }, joinParts([query.id, query.fields])),
  ];
  if (!query.rankings) return [...elements, createNotice("This query's rankings are")];
  if (!query.texts && texts.length) elements.push(createNotice("This query's document text is"));
  const grid = createElement("div", { className: "rankings" }, ...order.map((system) => createRanking(query, system)));
  grid.style.setProperty("--ranks", Math.max(1, ...query.rankings.map((ranking) => ranking.length)));
  return [...elements, grid];
}

function createRanking(query, system) {
  const notes = [`${metric} ${query.values[system].toFixed(3)}`, systems[system].note, systems[system].reading, describeFallback(query, system)];
  const title = createElement("h4", {}, systems[system].name, createElement("small", {}, joinParts(notes)));
  const items = query.rankings[system].map((documentIndex) => createDocumentItem(query, documentIndex, system));
  if (items.length) items[0].tabIndex = 0;
  const demotions = (query.demotions?.[system] ?? []).map(([documentIndex, rank]) => {
    const change = `rank ${query.rankings[baseline].indexOf(documentIndex) + 1} → ${rank ?? absentLabel}`;
    return createDocumentElement("p", query, documentIndex, createElement("small", {}, change));
  });
  if (demotions.length) demotions.unshift(createElement("b", { className: "bad" }, `Relevant, and left the top ${getElement("detail").dataset.rankCount}`));
  return createElement("div", { className: "ranking" }, title, createElement("ol", {}, ...items), createElement("div", { className: "demotions" }, ...demotions));
}

function createDocumentItem(query, documentIndex, system) {
  const item = Object.assign(createDocumentElement("li", query, documentIndex), { tabIndex: -1 });
  if (query.texts) {
    const text = texts[(query.ownTexts?.[system] ?? query.texts)[documentIndex]] ?? createElement("em", {}, "text withheld");
    item.append(createElement("small", { dir: "auto" }, text));
  }
  return item;
}

function createDocumentElement(tag, query, documentIndex, ...children) {
  const grade = query.grades[documentIndex];
  const kind = grade === null ? "unjudged" : grade > 0 ? "relevant" : "";
  const title = query.modelLabelled?.includes(documentIndex) ? "model-labelled" : "grade";
  const badge = createElement("b", { className: `grade ${kind}` }, grade === null ? ungradedLabel : `${title} ${grade}`);
  const element = createElement(tag, {}, hasGrades ? badge : "", query.documents[documentIndex], ...children);
  element.dataset.documentIndex = documentIndex;
  return element;
}

function highlightDocument(event) {
  const documentIndex = event.target.closest("[data-document-index]")?.dataset.documentIndex;
  for (const element of getElement("detail").querySelectorAll("[data-document-index]")) {
    element.classList.toggle("highlighted", element.dataset.documentIndex === documentIndex);
  }
}

getElement("detail").addEventListener("focusin", highlightDocument);
addPointerListener(getElement("detail"), highlightDocument);
addArrowNavigation(getElement("detail"), "li");
