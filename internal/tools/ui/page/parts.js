// The pieces that the sections share.

import {address} from './api.js';
import {h, svg} from './dom.js';

export const link = (view, parameters, ...children) => h('a', {href: '#' + address(view, parameters)}, children);

// code shows a key or a name, apart from the direction of the text around it.
export const code = text => h('code', null, text);

export const muted = (...children) => h('span', {class: 'muted'}, children);

export const below = (...children) => h('small', null, children);

export const badge = (tone, text) => h('span', {class: `badge ${tone}`}, text);

export const note = (...children) => h('p', {class: 'note'}, children);

export const notes = report => h('div', {class: 'notes'}, report.notes?.map(text => h('p', {class: 'alert'}, text)));

export const failure = error => h('p', {class: 'alert bad'}, error.message);

export const unrecorded = () => muted('not recorded');

export const card = (title, aside, ...children) =>
  h('section', {class: 'card'}, h('div', {class: 'heading'}, h('h2', null, title), aside), children);

export const keyLink = (key, revision) => link('key', {key, revision}, code(key));

export const leaseLink = id => link('lease', {id}, code(id));

// table takes columns of {title, cell, numeric}. In a narrow window each row
// becomes a block, and the cells carry their own titles.
export function table(columns, rows, whenEmpty) {
  if (!rows?.length) return note(whenEmpty);
  const style = column => column.numeric ? 'numeric' : column.wide && 'wide';
  return h('div', {class: 'scroll'}, h('table', null,
    h('thead', null, h('tr', null, columns.map(c => h('th', {scope: 'col', class: style(c)}, c.title)))),
    h('tbody', null, rows.map((row, i) => h('tr', null, columns.map(c => h('td', {class: style(c), 'data-title': c.title}, c.cell(row, i))))))));
}

export function bar(share, tone = '') {
  const width = Math.min(Math.max(share, 0), 1) * 100;
  return svg('svg', {class: `bar ${tone}`, 'aria-hidden': 'true'}, svg('rect', {width: `${width.toFixed(1)}%`, height: '100%'}));
}

// choices takes [label, parameters, chosen] for each link.
export const choices = (label, view, options) => h('nav', {class: 'choices', 'aria-label': label},
  options.map(([text, parameters, chosen]) => h('a', {href: '#' + address(view, parameters), 'aria-current': chosen && 'true'}, text)));

export const field = (name, label, value, placeholder) => h('label', {class: name}, h('span', null, label),
  h('input', {name, value: value ?? '', placeholder, autocomplete: 'off', autocapitalize: 'off', spellcheck: 'false'}));

// search is a form whose fields become the parameters of a view.
export const search = (view, action, ...fields) => h('form', {role: 'search', 'data-view': view}, fields, h('button', null, action));

export const pager = (view, parameters, next) => (parameters.from || next) && h('nav', {class: 'pager', 'aria-label': 'Pages'},
  parameters.from && link(view, {...parameters, from: ''}, 'First page'),
  parameters.from && h('button', {type: 'button', 'data-action': 'back'}, 'Back'),
  next && link(view, {...parameters, from: next}, 'Next page'));

// who shows a client's name above its address and its agent.
export function who(client) {
  if (!client) return unrecorded();
  const certificate = client.certificate !== client.user && client.certificate;
  const [first, ...rest] = [client.user, certificate, client.address, client.agent].filter(Boolean);
  return [h('bdi', null, first ?? 'unknown'), below(rest.map((text, i) => [i > 0 && ' · ', h('bdi', null, text)]))];
}
