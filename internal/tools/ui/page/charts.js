// Keeps the last few minutes of each member's readings, and draws them.

import {h, svg} from './dom.js';
import * as format from './format.js';
import {muted, note} from './parts.js';

const longestMillis = 5 * 60e3;
const shortestMillis = 60e3;
// A line is broken where the page has not looked for this long.
const gapMillis = 15e3;

const gauge = name => now => now[name];
const growth = (name, now, before) => now[name] >= before?.[name] ? now[name] - before[name] : NaN;
const perSecond = name => (now, before) => growth(name, now, before) / (now.time - before?.time) * 1000;

const charts = [
  {title: 'Requests a second', needs: 'requests', value: perSecond('requests'), spell: format.rate},
  {title: 'Revisions a second', needs: 'revision', value: perSecond('revision'), spell: format.rate},
  {title: 'Sent to clients a second', needs: 'sent_bytes', value: perSecond('sent_bytes'), spell: format.bytes},
  {title: 'Mean sync of the log', needs: 'syncs', value: (now, before) => growth('sync_seconds', now, before) / growth('syncs', now, before), spell: format.span},
  {title: 'Memory', needs: 'memory', value: gauge('memory'), spell: format.bytes},
  {title: 'Database', needs: 'database', value: gauge('database'), spell: format.bytes},
];

// Each look is {time, readings}, with the readings by member ID.
let looks = [];

export function record(overview) {
  const time = new Date(overview.time).getTime();
  if (time === looks.at(-1)?.time) return;
  looks = looks.filter(look => look.time > time - longestMillis);
  looks.push({time, readings: Object.fromEntries(overview.members.map(m => [m.id, m.readings]))});
}

export const colour = i => `series${i % 5}`;

export const dot = i => h('span', {class: `dot ${colour(i)}`, 'aria-hidden': 'true'});

function points(chart, id) {
  return looks.map((look, i) => {
    const now = look.readings[id];
    const joined = i > 0 && look.time - looks[i - 1].time < gapMillis;
    return {time: look.time, joined, value: now ? chart.value(now, joined ? looks[i - 1].readings[id] : undefined) : NaN};
  });
}

// roundUp returns a top for the axis that is easy to read.
function roundUp(value, chart) {
  if (!(value > 0)) return 1;
  const base = chart.spell === format.bytes ? 1024 ** Math.floor(Math.log(value) / Math.log(1024)) : 1;
  const power = base * 10 ** Math.floor(Math.log10(value / base));
  return power * [1, 1.5, 2, 3, 5, 8, 10, 15].find(step => step * power >= value * 1.05);
}

function path(line, start, end, top) {
  return line.map((p, i) => {
    if (!Number.isFinite(p.value)) return '';
    const at = `${((p.time - start) / (end - start) * 100).toFixed(2)} ${(100 - p.value / top * 100).toFixed(2)}`;
    return p.joined && Number.isFinite(line[i - 1].value) ? `L${at}` : `M${at}h0`;
  }).join('');
}

function draw(chart, members) {
  const caption = h('figcaption', null, chart.title);
  if (!looks.some(look => Object.values(look.readings).some(readings => readings?.[chart.needs] !== undefined))) {
    return h('figure', {class: 'card'}, caption, note('No member exposes this. See --metrics-urls.'));
  }
  const lines = members.map(m => points(chart, m.id));
  const top = roundUp(Math.max(...lines.flat().map(p => p.value).filter(Number.isFinite)), chart);
  const end = looks.at(-1).time;
  const start = Math.min(looks[0].time, end - shortestMillis);
  const latest = line => Number.isFinite(line.at(-1).value) ? chart.spell(line.at(-1).value) : '–';
  return h('figure', {class: 'card'}, caption,
    h('div', {class: 'axis'}, h('span', null, chart.spell(top)), h('span', null, `last ${format.span((end - start) / 1000)}`)),
    svg('svg', {class: 'plot', viewBox: '0 0 100 100', preserveAspectRatio: 'none', 'aria-hidden': 'true'},
      svg('path', {class: 'grid', d: 'M0 0H100M0 50H100M0 100H100'}),
      lines.map((line, i) => svg('path', {class: `line ${colour(i)}`, d: path(line, start, end, top)}))),
    h('ul', {class: 'legend'}, members.map((m, i) => h('li', null, dot(i), muted(m.name), ' ', latest(lines[i])))));
}

export const drawCharts = members => h('div', {class: 'charts'}, charts.map(chart => draw(chart, members)));
