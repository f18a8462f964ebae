// Leases, live and ended, and the queues of locks.

import {get} from './api.js';
import {h} from './dom.js';
import * as format from './format.js';
import {badge, bar, below, card, choices, code, field, keyLink, leaseLink, muted, note, notes, pager, search, table, unrecorded, who} from './parts.js';

// A lease is shown as at risk once less than this share of its TTL is left.
const closeShare = 0.2;

const tone = (lease, seconds) => seconds < closeShare * lease.ttl_seconds ? 'warn' : '';

const remaining = lease => [format.left(lease.left_seconds), bar(lease.left_seconds / lease.ttl_seconds, tone(lease, lease.left_seconds))];

const closest = lease => lease.closest
  ? h('span', {class: tone(lease, lease.closest.left_seconds)}, format.left(lease.closest.left_seconds))
  : muted('–');

const noRenewal = lease => lease.granted ? muted('never') : unrecorded();

// The keys of a lease that has ended are found just before the revision that deleted them.
const keyOf = (lease, key) => keyLink(key.text, lease.revision && lease.revision - 1);

function firstKey(lease) {
  if (!lease.keys) return muted(lease.key_count ? format.count(lease.key_count, 'key') : 'none');
  return [keyOf(lease, lease.keys[0]), lease.key_count > 1 && below(`and ${format.number(lease.key_count - 1)} more`)];
}

const state = lease => badge({live: 'good', expired: 'warn'}[lease.state] ?? '', lease.state);

function leaseTable(list) {
  const ago = act => `${format.since(act.time, list.time)} ago`;
  const middle = list.ended ? [
    {title: 'Ended', cell: l => [state(l), below(ago(l.ended))]},
    {title: 'Revoked by', wide: true, cell: l => l.state === 'revoked' ? who(l.ended.client) : muted('–')},
  ] : [
    {title: 'Now', numeric: true, cell: remaining},
    {title: 'Closest renewal', numeric: true, cell: closest},
    {title: 'Last renewal', cell: l => l.renewed ? [ago(l.renewed), below(`through ${l.renewed.member}`)] : noRenewal(l)},
  ];
  const none = list.histories ? 'No lease has ended lately.' : 'Not available here.';
  return table([
    {title: 'Lease', cell: l => [leaseLink(l.id), below(`TTL ${format.span(l.ttl_seconds)}`)]},
    ...middle,
    {title: 'Granted by', wide: true, cell: l => who(l.granted?.client)},
    {title: 'Keys', wide: true, cell: firstKey},
  ], list.leases, list.ended ? none : 'There are no leases.');
}

const leaseControls = (chosen, id) => [
  choices('Which leases', 'leases', [['Live', {}, chosen === 'live'], ['Recently ended', {ended: 1}, chosen === 'ended']]),
  search('lease', 'Inspect', field('id', 'Lease ID', id, 'in hexadecimal')),
];

// Without histories the server is asked about each lease in turn, which is too much to repeat.
const whileCheap = report => report?.histories !== false;

export const leases = {
  section: 'leases',
  live: whileCheap,
  controls: ({ended}) => leaseControls(ended ? 'ended' : 'live'),
  load: parameters => get('leases', parameters),
  draw: (list, parameters) => [
    notes(list),
    card(list.ended ? 'Recently ended' : 'Live leases', muted(format.count(list.total, 'lease')), leaseTable(list), pager('leases', parameters, list.next)),
  ],
};

function story(title, l, now) {
  const fact = (name, ...value) => [h('dt', null, name), h('dd', null, value)];
  const when = act => [format.moment(act.time, now), act.member && below(`through ${act.member}`)];
  const keys = l.keys ?? [];
  return card([title, code(l.id)], state(l), h('dl', null,
    l.state === 'live' ? fact('Now', remaining(l)) : fact(l.state === 'expired' ? 'Expired' : 'Revoked', when(l.ended)),
    l.state === 'revoked' && fact('Revoked by', who(l.ended.client)),
    fact('TTL', format.span(l.ttl_seconds)),
    fact('Granted by', who(l.granted?.client)),
    fact('Granted', l.granted ? when(l.granted) : unrecorded()),
    fact('Last renewal', l.renewed ? when(l.renewed) : noRenewal(l)),
    l.closest && fact('Closest renewal', closest(l), below(format.moment(l.closest.time, now))),
    fact('Keys', format.count(l.key_count, 'key'), l.revision ? `, deleted at revision ${l.revision}` : '',
      h('ul', null, keys.map(key => h('li', null, keyOf(l, key)))),
      keys.length < l.key_count && below(`${format.number(l.key_count - keys.length)} not shown`))));
}

export const lease = {
  section: 'leases',
  live: report => whileCheap(report) && !report?.lease?.ended,
  controls: ({id}) => leaseControls('', id),
  load: parameters => get('lease', parameters),
  draw: report => [
    notes(report),
    report.lease
      ? story('Lease ', report.lease, report.time)
      : card(['Lease ', code(report.id)], null, note(report.histories ? 'It is not live, and not among those that ended recently.' : 'It is not live.')),
    report.earlier?.map(l => story('An earlier lease with the ID ', l, report.time)),
  ],
};

function queue(lock, now) {
  const places = lock.holder ? [lock.holder, ...lock.waiters] : lock.waiters;
  const rest = lock.waiter_count - lock.waiters.length;
  return card(code(lock.name.text), muted(lock.waiter_count ? `${format.number(lock.waiter_count)} waiting` : 'nobody waiting'),
    lock.blocker && h('p', {class: 'alert bad'}, 'Nobody holds it: all wait for the older key ', keyLink(lock.blocker.text)),
    lock.blocker_unchecked && note('Many other keys are under this name. If one is older, the first in line is waiting for it.'),
    h('div', {class: 'queue'}, table([
      {title: 'Place', cell: (p, i) => p === lock.holder ? badge('accent', 'holder') : badge('', `waiter ${lock.holder ? i : i + 1}`)},
      {title: 'Who', wide: true, cell: p => who(p.lease.granted?.client)},
      {title: 'For', cell: p => p.since ? format.since(p.since, now) : unrecorded()},
      {title: 'Lease', cell: p => [leaseLink(p.lease.id), below(format.left(p.lease.left_seconds))]},
      {title: 'Key', wide: true, cell: p => [keyLink(p.key.text), below(`revision ${p.create_revision}`)]},
    ], places, '')),
    rest > 0 && note(`${format.count(rest, 'more waiter')}.`));
}

export const locks = {
  section: 'locks',
  live: whileCheap,
  controls: ({prefix}) => search('locks', 'Filter', field('prefix', 'Name begins with', prefix, '/locks/')),
  load: parameters => get('locks', parameters),
  draw: (list, parameters) => [
    notes(list),
    list.locks.length ? list.locks.map(lock => queue(lock, list.time)) : card('Locks and elections', null, note(list.prefix ? 'None with such a name is held.' : 'None is held.')),
    pager('locks', parameters, list.next),
  ],
};
