// Tooltips that identify a chart's points on hover, tap and focus. A bar opens its query.

const COINCIDENT_DISTANCE = 1; // in pixels
const queriesByIndex = new Map(queries.map((query) => [query.index, query]));
const getQuery = (point) => queriesByIndex.get(Number(point.dataset.query));
const tooltip = createElement("div", { id: "tooltip", role: "tooltip" });
let tooltipSource; // the pointer type that opened the tooltip, or "focus"

function getDistance(point, x, y) {
  const { left, top, width, height } = point.getBoundingClientRect();
  // A bar is selected by its column, whatever its height.
  return Math.hypot(left + width / 2 - x, point.dataset.query ? 0 : top + height / 2 - y);
}

function hideTooltip() {
  tooltip.remove();
  document.querySelector(".point.active")?.classList.remove("active");
}

function showTooltip(point, points, source) {
  hideTooltip();
  tooltipSource = source;
  const { left, top, width, height } = point.getBoundingClientRect();
  const coincident = points.filter((other) => !other.dataset.query && getDistance(other, left + width / 2, top + height / 2) < COINCIDENT_DISTANCE);
  tooltip.textContent = [...new Set([point, ...coincident])].map((item) => item.ariaLabel).join("\n\n");
  point.classList.add("active");
  point.after(tooltip);
  const maxLeft = point.parentElement.clientWidth - tooltip.offsetWidth;
  tooltip.style.left = `${Math.max(0, Math.min(maxLeft, point.offsetLeft - tooltip.offsetWidth / 2))}px`;
  const fitsAbove = top > tooltip.offsetHeight;
  tooltip.style.top = `${point.offsetTop + (fitsAbove ? -tooltip.offsetHeight - 4 : height + 4)}px`;
}

for (const chart of document.querySelectorAll(".chart:has(.point)")) {
  const points = [...chart.querySelectorAll(".point")];
  points.forEach((point, index) => {
    point.tabIndex = index === 0 ? 0 : -1; // a chart is one tab stop; arrow keys reach the others
    const query = getQuery(point);
    if (query) Object.assign(point, { role: "link", ariaLabel: `${query.id}: ${query.text}\n${point.ariaLabel}` });
  });
  const findNearest = ({ clientX, clientY }) => {
    const distances = points.map((point) => getDistance(point, clientX, clientY));
    return points[distances.indexOf(Math.min(...distances))];
  };
  const openPoint = (point) => {
    if (!getQuery(point)) return;
    hideTooltip();
    openQuery(getQuery(point), chart.dataset.system);
  };
  addPointerListener(chart, (event) => showTooltip(findNearest(event), points, event.pointerType));
  // A click from assistive technology has no position.
  chart.addEventListener("click", (event) => openPoint(event.detail ? findNearest(event) : event.target));
  chart.addEventListener("keydown", (event) => {
    if (!["Enter", " "].includes(event.key) || !getQuery(event.target)) return;
    event.preventDefault();
    openPoint(event.target);
  });
  chart.addEventListener("focusin", ({ target }) => showTooltip(target, points, "focus"));
  // Each event closes only its own tooltip: a scroll to a focused point also causes `pointerleave`.
  chart.addEventListener("focusout", ({ target }) => target.matches(".active") && hideTooltip());
  chart.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && tooltipSource === "mouse" && hideTooltip());
  addArrowNavigation(chart, ".point");
}
addEventListener("click", ({ target }) => target.closest(".chart") || hideTooltip());
addEventListener("keydown", ({ key }) => key === "Escape" && hideTooltip());
