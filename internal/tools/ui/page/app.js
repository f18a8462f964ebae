// Follows the address, keeps the page up to date, and takes the keyboard's shortcuts.
//
// A view has the section that it belongs to and draw(data, parameters). It may have
// controls(parameters), load(parameters), and live(data) to say whether to load again.

import {activity} from './activity.js';
import {address, takeSecret} from './api.js';
import {h, update} from './dom.js';
import {key, keys} from './keys.js';
import {lease, leases, locks} from './leases.js';
import {alerts, examine, look, overview, summary} from './overview.js';
import {failure, note} from './parts.js';

const refreshMillis = 2000;
const views = new Map(Object.entries({overview, activity, leases, lease, locks, keys, key}));

const main = document.querySelector('main');
const sections = [...document.querySelectorAll('header nav a')];
const pauseButton = document.getElementById('pause');

// shown is the current view with its parameters, and its data or error once loaded.
let shown;
let paused = false;

function redraw() {
  const {view, parameters, data, error} = shown;
  update(document.getElementById('summary'), summary());
  update(document.getElementById('alerts'), alerts());
  const waiting = view.load && !data;
  update(main,
    h('div', {class: 'controls'}, view.controls?.(parameters)),
    h('div', {class: 'content'}, error ? failure(error) : waiting ? h('div', {class: 'loading'}, note('Loading…')) : view.draw(data, parameters)));
}

async function load() {
  const target = shown;
  if (!target.view.load || target.loading) return;
  target.loading = true;
  try {
    Object.assign(target, {data: await target.view.load(target.parameters), error: undefined});
  } catch (error) {
    target.error = error;
  }
  target.loading = false;
  if (target === shown) redraw();
}

function navigate() {
  takeSecret();
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const view = views.get(name) ?? overview;
  shown = {view, parameters: Object.fromEntries(new URLSearchParams(query))};
  for (const a of sections) {
    a.ariaCurrent = a.hash === `#${view.section}` ? 'page' : null;
    if (a.ariaCurrent) document.title = `${a.textContent} · Tenure`;
  }
  // The focus would otherwise be lost with the link that had it.
  if (main.contains(document.activeElement)) main.focus({preventScroll: true});
  main.replaceChildren();
  scrollTo(0, 0);
  redraw();
  load();
}

async function refresh() {
  if (!paused && !document.hidden) {
    if (shown.view.live?.(shown.data)) load();
    await look();
    redraw();
    if (shown.view === overview) examine(redraw);
  }
  setTimeout(refresh, refreshMillis);
}

function go(hash) {
  if (location.hash === hash) navigate();
  else location.hash = hash;
}

const actions = {back: () => history.back(), examine: () => examine(redraw, true)};

document.addEventListener('click', event => {
  actions[event.target.dataset.action]?.();
  // A link to where the reader already is loads it again.
  if (event.target.closest('a')?.hash === location.hash) navigate();
});

pauseButton.addEventListener('click', () => {
  paused = !paused;
  pauseButton.textContent = paused ? 'Resume' : 'Pause';
  pauseButton.classList.toggle('engaged', paused);
});

main.addEventListener('submit', event => {
  event.preventDefault();
  go('#' + address(event.target.dataset.view, Object.fromEntries(new FormData(event.target))));
});

document.addEventListener('keydown', event => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches('input')) {
    if (event.key === 'Escape') main.focus({preventScroll: true});
    return;
  }
  const input = main.querySelector('input');
  if (event.key === '/' && input) {
    event.preventDefault();
    input.focus();
    input.select();
  } else if (event.key === 'p') {
    pauseButton.click();
  } else {
    sections.find(a => a.ariaKeyShortcuts === event.key)?.click();
  }
});

addEventListener('hashchange', navigate);
navigate();
refresh();
