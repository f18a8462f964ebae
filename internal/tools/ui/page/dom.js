// Builds and updates the page. A string only ever becomes a text node or an
// attribute's value, so nothing that the cluster holds can become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value !== undefined && value !== false) element.setAttribute(name, value === true ? '' : value);
  }
  element.append(...children.flat(Infinity).filter(child => child || child === 0));
  return element;
}

export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

// update gives parent the new children by changing what differs. The focus, a
// selection, typed text and scrolling thus survive each refresh.
export function update(parent, ...children) {
  const wanted = [...h('div', null, children).childNodes];
  const present = [...parent.childNodes];
  present.slice(wanted.length).forEach(node => node.remove());
  wanted.forEach((node, i) => present[i] ? patch(present[i], node) : parent.append(node));
}

function patch(present, wanted) {
  if (present.nodeName !== wanted.nodeName) {
    present.replaceWith(wanted);
  } else if (present.nodeType === Node.TEXT_NODE) {
    if (present.data !== wanted.data) present.data = wanted.data;
  } else {
    for (const name of present.getAttributeNames()) {
      // Whether details are open is the reader's choice.
      if (!wanted.hasAttribute(name) && name !== 'open') present.removeAttribute(name);
    }
    for (const {name, value} of wanted.attributes) {
      if (present.getAttribute(name) !== value) present.setAttribute(name, value);
    }
    update(present, ...wanted.childNodes);
  }
}
