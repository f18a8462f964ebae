// The members, the charts and doctor's findings.

import {get} from './api.js';
import {dot, drawCharts, record} from './charts.js';
import {h} from './dom.js';
import * as format from './format.js';
import {badge, below, card, code, failure, link, muted, note, table} from './parts.js';

const examineEveryMillis = 5 * 60e3;

// cluster is the latest look, and trouble the reason why the one after it failed.
let cluster, trouble;
const doctor = {report: undefined, error: undefined, busy: false, asked: 0, about: undefined};

export async function look() {
  try {
    cluster = await get('overview');
    trouble = undefined;
    record(cluster);
  } catch (error) {
    trouble = error;
  }
}

const up = () => cluster.members.filter(m => !m.down);

export function summary() {
  if (trouble) return badge('bad', 'Not connected');
  if (!cluster) return muted('Connecting…');
  if (cluster.problem) return badge('bad', 'No member answers');
  const total = cluster.members.length;
  const well = up().length === total && up().every(m => m.has_leader);
  return badge(well ? 'good' : 'bad', `${up().length} of ${format.count(total, 'member')} up`);
}

// alerts says what is wrong, above every section.
export function alerts() {
  const alert = (headline, ...detail) => h('p', {class: 'alert bad'}, h('strong', null, headline), ' ', detail);
  if (trouble) return alert('Nothing is being updated.', trouble.message);
  if (!cluster) return [];
  if (cluster.problem) return alert('No member answers.', cluster.problem);
  const voters = cluster.members.filter(m => !m.learner);
  const led = up().some(m => m.has_leader);
  const quorum = `${voters.filter(m => !m.down).length} of ${format.count(voters.length, 'voter')} can be reached from here`;
  return [
    !led && alert('The cluster has no leader, and takes no writes.', `${quorum}. What is shown may be out of date.`),
    cluster.members.filter(m => m.down).map(m => alert(`${m.name} is down,`, `or cannot be reached from here. ${led ? 'The cluster still has a leader.' : ''}`)),
    led && up().filter(m => !m.has_leader).map(m => alert(`${m.name} has no leader.`, 'It is running, but is cut off from the others.')),
    [...new Set(up().filter(m => m.has_leader).flatMap(m => m.errors ?? []))].map(text => alert('A member reports:', text)),
  ];
}

function role(m) {
  if (m.down) return badge('bad', 'down');
  if (!m.has_leader) return badge('bad', 'no leader');
  if (m.leader) return badge('accent', 'leader');
  return badge('', m.learner ? 'learner' : 'follower');
}

function members() {
  const whenUp = cell => m => m.down ? muted('–') : cell(m);
  const reading = (name, spell) => whenUp(m => name in m.readings ? spell(m.readings[name]) : muted('not exposed'));
  const lag = m => m.lag === 0 ? 'none' : `${format.number(m.lag)} ${m.lag === 1 ? 'entry' : 'entries'}`;
  return card('Members', null, table([
    {title: 'Member', cell: (m, i) => [dot(i), h('strong', null, m.name), below(m.endpoint), m.down && h('small', {class: 'cause'}, m.down)]},
    {title: 'Role', cell: role},
    {title: 'Lag', numeric: true, cell: whenUp(lag)},
    {title: 'Revision', numeric: true, cell: whenUp(m => format.number(m.revision))},
    {title: 'Keys', numeric: true, cell: reading('keys', format.number)},
    {title: 'Watchers', numeric: true, cell: reading('watchers', format.number)},
    {title: 'Release', cell: whenUp(m => m.release)},
  ], cluster.members, 'The members are not known until one of them answers.'));
}

// examine asks for doctor's findings if they are old, or from before a member came or went.
export async function examine(redraw, forced) {
  if (!cluster || doctor.busy) return;
  const about = cluster.members.map(m => [m.id, Boolean(m.down), m.has_leader, m.errors]).join();
  const changed = doctor.about !== undefined && about !== doctor.about;
  if (!forced && !changed && Date.now() - doctor.asked < examineEveryMillis) return;
  const again = forced || changed || doctor.asked > 0 || up().length < cluster.members.length;
  Object.assign(doctor, {busy: true, asked: Date.now(), about});
  redraw();
  try {
    Object.assign(doctor, {report: await get('doctor', {again}), error: undefined});
  } catch (error) {
    Object.assign(doctor, {report: undefined, error});
  }
  doctor.busy = false;
  redraw();
}

const tones = {ok: 'good', finding: 'bad', inconclusive: 'warn', 'not measured': 'warn'};

// A line must not break at the hyphens of a flag.
const advice = text => text.split(/(--[\w-]+)/).map((part, i) => i % 2 ? h('code', {class: 'flag'}, part) : part);

function checks(report) {
  const found = report.checks.filter(c => c.verdict === 'finding');
  const others = report.checks.filter(c => c.verdict !== 'finding');
  const unsure = others.filter(c => tones[c.verdict] === 'warn').length;
  const passed = others.filter(c => c.verdict === 'ok').length;
  return [
    h('div', null, found.length === 0 && note(unsure ? 'Nothing found, but not everything could be measured.' : 'Nothing needs attention.'),
      found.map(c => h('div', {class: 'finding'}, h('h3', null, c.name), c.evidence.map(line => h('p', null, line)), h('p', {class: 'muted'}, advice(c.advice ?? ''))))),
    h('details', null, h('summary', null, `${format.count(passed, 'check')} passed` + (unsure ? `, ${unsure} not measured` : '')), table([
      {title: 'Check', cell: c => c.name},
      {title: 'Verdict', cell: c => badge(tones[c.verdict] ?? '', c.verdict)},
      {title: 'Evidence', wide: true, cell: c => muted(c.evidence?.join('; '))},
    ], others, '')),
  ];
}

function findings() {
  const {report, error, busy} = doctor;
  const aside = h('span', null, muted(busy ? 'Examining…' : report && `${format.since(report.time, cluster.time)} ago`), ' ',
    h('button', {type: 'button', 'data-action': 'examine'}, 'Examine again'));
  return card('Doctor', aside, error ? failure(error) : report ? checks(report) : note('This takes a few seconds.'));
}

function largest() {
  const survey = doctor.report?.prefixes;
  const partial = survey?.surveyed < survey?.keys && muted(`among ${format.number(survey.surveyed)} of ${format.count(survey.keys, 'key')}`);
  return card('Largest prefixes', partial, table([
    {title: 'Prefix', cell: p => link('keys', {prefix: p.prefix}, code(p.prefix))},
    {title: 'Keys', numeric: true, cell: p => format.number(p.keys)},
    {title: 'Size', numeric: true, cell: p => (p.bytes_estimated ? 'about ' : '') + format.bytes(p.bytes)},
  ], survey?.top, survey ? survey.error || 'There are no keys.' : 'These come with doctor’s findings.'));
}

export const overview = {
  section: 'overview',
  draw: () => cluster && [members(), h('div', {class: 'pair'}, findings(), largest()), cluster.members.length > 0 && drawCharts(cluster.members)],
};
