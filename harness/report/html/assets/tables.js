// Sorting and filtering of the systems table, and the stacked layout of tables that do not fit.

const getCellText = (cell) => cell.firstChild?.textContent.trim() ?? "";

// Returns NaN for a cell without a value, such as "-" or "unknown".
function parseCellValue(cell) {
  const text = getCellText(cell);
  if (text === "baseline") return 0;
  return parseFloat(text.replace(/[$,<>]/g, "")) * (text.endsWith(" s") ? 1000 : 1);
}

function sortTable(table, headerCell) {
  const sign = headerCell.ariaSort === "ascending" ? -1 : 1;
  for (const cell of table.tHead.rows[0].cells) cell.ariaSort = null;
  headerCell.ariaSort = sign > 0 ? "ascending" : "descending";
  const compareCells = (a, b) => {
    if (headerCell.cellIndex === 0) return sign * getCellText(a).localeCompare(getCellText(b), "en", { numeric: true });
    const [x, y] = [a, b].map(parseCellValue);
    return isNaN(x) - isNaN(y) || sign * (x - y) || 0; // missing values are last in both directions
  };
  const [body] = table.tBodies;
  body.append(...[...body.rows].sort((a, b) => compareCells(a.cells[headerCell.cellIndex], b.cells[headerCell.cellIndex])));
}

function addSortAndFilter(table) {
  for (const cell of table.tHead.rows[0].cells) {
    cell.append(createElement("button", { type: "button", onclick: () => sortTable(table, cell) }, ...cell.childNodes));
  }
  const descriptions = new Map([...getElement("setup").querySelectorAll("li")].map((item) => [getCellText(item), item.textContent]));
  const rows = [...table.tBodies[0].rows];
  const input = createElement("input", { type: "search", placeholder: "name, kind or model", autocomplete: "off" });
  const status = createElement("p", { className: "legend", role: "status" });
  input.addEventListener("input", () => {
    for (const row of rows) {
      const text = `${descriptions.get(getCellText(row.cells[0]))} ${row.cells[0].textContent}`.toLowerCase();
      row.hidden = !splitTerms(input.value).every((term) => text.includes(term));
    }
    const shownCount = rows.filter((row) => !row.hidden).length;
    status.textContent = shownCount < rows.length ? `Systems shown: ${shownCount} of ${rows.length}.` : "";
  });
  table.parentElement.before(createElement("div", { className: "controls" }, createElement("label", {}, "Filter systems", input)), status);
}

const narrowScreen = matchMedia("screen and (max-width: 800px)");

// On a narrow screen, a table that is wider than the page shows each row as a block of labelled values.
function stackOnOverflow(table) {
  const titles = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.title = titles[cell.cellIndex];
  const updateLayout = () => {
    table.classList.remove("stacked");
    table.classList.toggle("stacked", narrowScreen.matches && table.offsetWidth > table.parentElement.clientWidth);
  };
  addEventListener("resize", updateLayout);
  table.closest("details")?.addEventListener("toggle", updateLayout);
  updateLayout();
}

addSortAndFilter(document.querySelector("#systems table"));
document.querySelectorAll("section:not(#queries) table").forEach(stackOnOverflow);
