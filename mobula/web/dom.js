// Building elements. Strings only ever become text nodes, so nothing that a model wrote is read as markup.

/** `h("button.primary", {onclick}, "Go")`. The options are properties, or attributes where they have a dash. */
export function h(name, options, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(options ?? {})) {
    if (key.includes("-")) element.setAttribute(key, value);
    else element[key] = value;
  }
  return fill(element, ...children);
}

/** Replace an element's children, leaving out those that are false or empty. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
  return element;
}

export function svg(tag, attributes = {}) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

/** A function that calls `draw` only when its arguments differ from the last time, which keeps focus and selection. */
export function onChange(draw) {
  let last;
  return (...values) => {
    if (last && values.every((value, index) => value === last[index])) return;
    last = values;
    draw(...values);
  };
}

/** A function that appends to `parent` an element for each item that a growing list has gained. */
export function appender(parent, draw) {
  let drawn = 0;
  return (items) => {
    while (drawn < items.length) parent.append(draw(items[drawn++]));
  };
}

/** Grow a scrolling element, staying at its end if the reader was there. */
export function keepAtEnd(scroller, grow) {
  const atEnd = scroller.scrollTop + scroller.clientHeight >= scroller.scrollHeight - 8;
  grow();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

export function panel(name, title, extras, ...body) {
  return h(`section.panel.${name}`, { "aria-label": title }, h("header", {}, h("h2", {}, title), extras), ...body);
}
