// Who is asking for what, as in `tenure top`.

import {get} from './api.js';
import {h} from './dom.js';
import * as format from './format.js';
import {bar, below, card, choices, code, muted, note, table, who} from './parts.js';

const orders = ['load', 'calls', 'bytes', 'time', 'refusals', 'watchers', 'leases'];

// A range of all keys begins with a zero byte.
const prefix = name => name === '"\\x00"' ? muted('(every key)') : code(name);

function usageColumns(total) {
  const shared = (field, spell) => row => [spell(row[field]), bar(row[field] / (total[field] || 1))];
  const plain = field => row => row[field] ? format.number(row[field]) : muted('0');
  return [
    {title: 'Calls/s', numeric: true, cell: shared('calls_per_second', format.rate)},
    {title: 'Bytes/s', numeric: true, cell: shared('bytes_per_second', format.bytes)},
    {title: 'Time', numeric: true, cell: shared('seconds', format.span)},
    {title: 'Refusals', numeric: true, cell: plain('refusals')},
    {title: 'Watchers', numeric: true, cell: plain('watchers')},
    {title: 'Leases', numeric: true, cell: plain('leases')},
  ];
}

function accounts(report) {
  if (report.unavailable) {
    return card('Clients and prefixes', null, note('Not available: this server keeps no accounts of its clients. It is etcd, or an older release of Tenure.'));
  }
  const usage = usageColumns(report.total);
  const quiet = 'Nothing has been asked lately.';
  const mainly = c => below(c.method && `mainly ${c.method}`, c.method && c.prefix && ' · ', c.prefix && ['mainly on ', prefix(c.prefix)]);
  return [
    h('div', {class: 'notes'}, report.members.filter(m => m.problem).map(m => h('p', {class: 'alert'}, `These figures leave out ${m.name}: ${m.problem}`))),
    card('Clients', muted(`over the last ${format.span(report.seconds)}`), table([{title: 'Client', cell: c => [who(c), mainly(c)]}, ...usage], report.clients, quiet)),
    card('Prefixes', null, table([{title: 'Prefix', cell: p => prefix(p.name)}, ...usage], report.prefixes, quiet)),
    card('Methods', null, table([{title: 'Method', cell: m => m.name}, ...usage], report.methods, quiet)),
    card('Slowest calls', null, table([
      {title: 'Call', cell: s => [s.method, below(s.key && code(s.key))]},
      {title: 'Client', wide: true, cell: s => who(s.client)},
      {title: 'Member', cell: s => s.member},
      {title: 'Result', cell: s => s.code},
      {title: 'Took', numeric: true, cell: s => format.span(s.seconds)},
      {title: 'Sent', numeric: true, cell: s => format.bytes(s.sent_bytes)},
      {title: 'When', numeric: true, cell: s => `${format.since(s.ended, report.time)} ago`},
    ], report.slowest, quiet)),
  ];
}

export const activity = {
  section: 'activity',
  live: () => true,
  controls: ({sort = 'load'}) => [muted('Heaviest by'), choices('Order', 'activity', orders.map(order => [order, {sort: order}, order === sort]))],
  load: ({sort = 'load'}) => get('activity', {sort}),
  draw: accounts,
};
