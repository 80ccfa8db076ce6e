// Shared helpers. Data and URL parameters are inserted only as text nodes, never parsed as markup.
"use strict";

const getElement = (id) => document.getElementById(id);
const { metric, hasGrades, ungradedLabel, absentLabel, systems, baseline, initialSystem, queries, texts } = JSON.parse(getElement("data").textContent);
const joinParts = (parts) => parts.filter(Boolean).join(" · ");
const splitTerms = (text) => text.toLowerCase().split(/\s+/);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const getPosition = ({ clientX, clientY }) => `${clientX},${clientY}`;
let pointerPosition; // updated last, when the event has bubbled to the window
addEventListener("pointermove", (event) => (pointerPosition = getPosition(event)));

// Calls `listener` for a click, a tap or a pointer movement. After a scroll, browsers also send
// events for a stationary mouse, which must not override the keyboard focus.
function addPointerListener(element, listener) {
  element.addEventListener("click", listener);
  element.addEventListener("pointermove", (event) => getPosition(event) === pointerPosition || listener(event));
}

// Arrow keys, Home and End move the focus among the container's elements that match `selector`.
function addArrowNavigation(container, selector, onMove = () => {}) {
  container.addEventListener("keydown", (event) => {
    const items = [...container.querySelectorAll(selector)];
    const index = items.indexOf(event.target);
    const indexes = { ArrowUp: index - 1, ArrowLeft: index - 1, ArrowDown: index + 1, ArrowRight: index + 1, Home: 0, End: items.length - 1 };
    const item = items[indexes[event.key]];
    if (index < 0 || !item || event.altKey || event.metaKey) return; // with a modifier, it is Back or Forward
    event.preventDefault();
    item.focus();
    onMove(item);
  });
}

// Collapsed details would be missing from the printed page.
addEventListener("beforeprint", () => {
  const collapsed = [...document.querySelectorAll("details:not([open])")];
  collapsed.forEach((details) => (details.open = true));
  addEventListener("afterprint", () => collapsed.forEach((details) => (details.open = false)), { once: true });
});
