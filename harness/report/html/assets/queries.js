// The query list. The URL fragment stores its state: #SECTION&system=NAME&query=ID&sort=…&search=…

const PAGE_SIZE = 100;
const MIN_DETAIL_HEIGHT = 400; // pixels of the rankings that a selection brings into view
const SORT_SIGNS = new Map([["losses", 1], ["gains", -1], ["input", 0]]);
const searchTexts = new Map(queries.map((query) => [query, `${query.id} ${query.text} ${query.fields}`.toLowerCase()]));
const { tHead: listHead, tBodies: [listBody] } = getElement("list").firstChild;
// The list is rendered from this object and never from the controls, whose values Back can change.
const state = { system: initialSystem, query: undefined, sort: "losses", search: "" };
let matches = [];

const isComparingToBaseline = () => hasGrades && baseline !== null && state.system !== baseline;
const getListedSystems = () => (isComparingToBaseline() ? [baseline, state.system] : systems.length ? [state.system] : []);
const getDifference = (query) => (isComparingToBaseline() ? query.gains : query.values)[state.system];
const createHeaderCell = (title, ...notes) => createElement("th", {}, title, createElement("small", {}, joinParts(notes)));

function findMatches() {
  const [terms, id] = [splitTerms(state.search), state.search.trim()];
  const getIdScore = (query) => (query.id === id) + (query.id.toLowerCase() === id.toLowerCase());
  return queries
    .filter((query) => terms.every((term) => searchTexts.get(query).includes(term)))
    .sort((a, b) => getIdScore(b) - getIdScore(a) || SORT_SIGNS.get(state.sort) * (getDifference(a) - getDifference(b)));
}

// Selects the first match, unless `state.query` is set.
function renderList() {
  for (const key of ["system", "sort", "search"]) {
    if (getElement(key).value !== String(state[key])) getElement(key).value = state[key];
  }
  matches = findMatches();
  state.query ??= matches[0];
  const titles = getListedSystems().map((index) => createHeaderCell(systems[index].name, metric, systems[index].note));
  if (isComparingToBaseline()) titles.push(createHeaderCell("difference"));
  listHead.replaceChildren(createElement("tr", {}, createHeaderCell("query"), ...titles));
  listBody.replaceChildren();
  appendRows(Math.max(PAGE_SIZE, matches.indexOf(state.query) + 1));
  renderSelection();
  const row = listBody.querySelector("[aria-current]");
  getElement("list").scrollTop = row ? row.offsetTop - listHead.offsetHeight : 0;
}

function appendRows(rowCount) {
  listBody.append(...matches.slice(listBody.rows.length, listBody.rows.length + rowCount).map(createQueryRow));
  const [shownCount, matchCount] = [listBody.rows.length, matches.length].map((count) => count.toLocaleString("en"));
  getElement("count").textContent = matches.length ? `Queries shown: ${shownCount} of ${matchCount}.` : "No query matches.";
  getElement("more").hidden = listBody.rows.length === matches.length;
}

function createQueryRow(query) {
  const title = createElement("button", { type: "button", dir: "auto", tabIndex: -1 }, query.text || query.id);
  const row = createElement("tr", {}, createElement("td", {}, title, createElement("small", {}, query.id)));
  for (const index of getListedSystems()) {
    row.append(createElement("td", {}, query.values[index].toFixed(3), createElement("small", {}, describeFallback(query, index))));
  }
  if (isComparingToBaseline()) {
    const change = getDifference(query);
    const className = change > 0 ? "good" : change < 0 ? "bad" : "";
    row.append(createElement("td", { className }, (change > 0 ? "+" : "") + change.toFixed(3)));
  }
  return row;
}

// Only the selected row is a tab stop, so the rankings follow it in the tab order.
function renderSelection() {
  const selectedIndex = matches.indexOf(state.query);
  [...listBody.rows].forEach((row, index) => {
    row.ariaCurrent = index === selectedIndex ? "true" : null;
    row.querySelector("button").tabIndex = index === Math.max(0, selectedIndex) ? 0 : -1;
  });
  getElement("position").textContent = selectedIndex < 0 ? "" : `Selected: ${(selectedIndex + 1).toLocaleString("en")} of ${matches.length.toLocaleString("en")}.`;
  const order = [...new Set([baseline, state.system, ...systems.keys()])].filter((index) => index in systems);
  getElement("detail").replaceChildren(...(state.query ? renderRankings(state.query, order) : []));
}

function selectRow(element, historyMethod) {
  state.query = matches[element.closest("tr").sectionRowIndex];
  renderSelection();
  saveState(historyMethod);
}

function revealRankings() {
  const { top, height } = getElement("detail").getBoundingClientRect();
  scrollBy(0, Math.max(0, top + Math.min(height, MIN_DETAIL_HEIGHT, innerHeight) - innerHeight));
}

function openQuery(query, systemName) {
  Object.assign(state, { query, system: systems.findIndex(({ name }) => name === systemName), search: "" });
  renderList();
  saveState("pushState");
  listBody.querySelector("[aria-current] button").focus({ preventScroll: true });
  getElement("queries").scrollIntoView();
  revealRankings();
}

function formatFragment(section) {
  const { system, query, sort, search } = state;
  const entries = Object.entries({ system: systems[system]?.name, query: query?.id, sort: sort !== "losses" && sort, search });
  return `#${section}&${new URLSearchParams(entries.filter(([, value]) => value))}`;
}

function saveState(historyMethod, section = "queries") {
  getElement("link-notice").hidden = true;
  const fragment = formatFragment(section);
  if (fragment !== location.hash) history[historyMethod](null, "", fragment);
}

function loadState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [systemName, queryId, sort] = ["system", "query", "sort"].map((key) => parameters.get(key));
  const system = systems.findIndex(({ name }) => name === systemName || name === `${systemName} (simulated)`);
  state.system = system < 0 ? initialSystem : system;
  state.query = queries.find(({ id }) => id === queryId);
  state.sort = SORT_SIGNS.has(sort) ? sort : "losses";
  state.search = parameters.get("search") ?? "";
  const missing = [systemName && system < 0 && `system "${systemName}"`, queryId && !state.query && `query "${queryId}"`].filter(Boolean);
  getElement("link-notice").textContent = `This view has no ${missing.join(" and no ")}, so it shows the default.`;
  getElement("link-notice").hidden = !missing.length;
  renderList();
  const [section] = parameters.keys();
  getElement(systemName || queryId ? (getElement(section) ? section : "queries") : section)?.scrollIntoView();
}

getElement("system").append(...systems.map(({ name }, index) => new Option(name, index)));
for (const key of ["system", "sort", "search"]) {
  getElement(key).addEventListener("input", ({ target: { value } }) => {
    // Typing a search adds one history entry, not one for each character.
    const historyMethod = key === "search" && state.search ? "replaceState" : "pushState";
    Object.assign(state, key === "system" ? { system: Number(value) } : { [key]: value, query: undefined });
    renderList();
    getElement("list").scrollTop = 0; // the selection may be far down in another system's order
    saveState(historyMethod);
  });
}
for (const link of document.querySelectorAll('header a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    if (!location.hash.includes("&")) return;
    event.preventDefault(); // the link's own fragment would discard the state
    const section = getElement(link.hash.slice(1));
    saveState("pushState", section.id);
    Object.assign(section, { tabIndex: -1 }).focus({ preventScroll: true });
    section.scrollIntoView();
  });
}
listBody.addEventListener("click", ({ target }) => {
  if (!target.closest("tr")) return;
  selectRow(target, "pushState");
  revealRankings();
});
addArrowNavigation(listBody, "button", (button) => selectRow(button, "replaceState"));
getElement("more").addEventListener("click", () => {
  const firstNewIndex = listBody.rows.length;
  appendRows(PAGE_SIZE);
  listBody.rows[firstNewIndex].querySelector("button").focus();
});
// Scrolling to the focused row must leave room for the sticky header.
new ResizeObserver(() => getElement("list").style.setProperty("--header-height", `${listHead.offsetHeight}px`)).observe(listHead);
addEventListener("popstate", loadState);
loadState();
