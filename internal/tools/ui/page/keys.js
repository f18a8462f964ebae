// The key browser, and one key's history.

import {get} from './api.js';
import {h} from './dom.js';
import * as format from './format.js';
import {card, code, failure, field, leaseLink, link, muted, note, pager, search, table} from './parts.js';

const path = (folders, revision) => h('nav', {class: 'path', 'aria-label': 'Path'},
  link('keys', {revision}, 'All keys'), folders.map(folder => link('keys', {prefix: folder.key, revision}, code(folder.name))));

const revisionField = revision => field('revision', 'As of revision', revision, 'newest');

export const keys = {
  section: 'keys',
  controls: ({prefix, revision}) => search('keys', 'Browse', field('prefix', 'Key begins with', prefix, '/registry/'), revisionField(revision)),
  load: parameters => get('keys', parameters),
  draw(page, parameters) {
    const {revision} = parameters;
    const name = row => row.keys
      ? link('keys', {prefix: row.key, revision}, h('strong', null, code(row.name)))
      : link('key', {key: row.key, revision}, code(row.name));
    return card(path(page.path, revision), muted(`${format.count(page.total, 'key')} at revision ${revision ?? page.current_revision}`),
      h('div', {class: 'compact'}, table([
        {title: 'Name', cell: name},
        {title: 'Keys inside', numeric: true, cell: row => row.keys && format.number(row.keys)},
        {title: 'Version', numeric: true, cell: row => row.version && format.number(row.version)},
        {title: 'Changed at revision', numeric: true, cell: row => row.mod_revision},
      ], page.rows, parameters.from ? 'There are no more.' : 'No key begins so.')),
      pager('keys', parameters, page.next));
  },
};

function shown({value, error}, at) {
  if (error) return failure(error);
  const size = value.shown_bytes < value.bytes ? `the first ${format.bytes(value.shown_bytes)} of ${format.bytes(value.bytes)}` : format.bytes(value.bytes);
  return card(`Value at revision ${at}`, muted(value.binary ? `binary, ${size}` : size),
    value.bytes ? h('pre', {class: value.binary && 'binary', tabindex: 0}, value.text) : note('The value is empty.'));
}

function ending(history, parameters) {
  if (history.older) return h('nav', {class: 'pager', 'aria-label': 'Pages'}, link('key', {key: parameters.key, revision: history.older}, 'Older versions'));
  if (history.compacted) return note(history.versions.length ? 'Older versions have been compacted away.' : 'That revision has been compacted away.');
  if (history.versions.length) return note(`The key was created at revision ${history.versions[0].create_revision}.`);
  return note(`There is no such key ${parameters.revision ? 'at that revision' : 'now'}. If it was deleted, look as of an earlier revision.`);
}

export const key = {
  section: 'keys',
  controls: ({key, revision}) => search('key', 'Look', field('key', 'Key', key), revisionField(revision)),
  async load({key, revision, show}) {
    const asked = show && get('value', {key, revision: show}).then(value => ({value}), error => ({error}));
    return {history: await get('history', {key, revision}), asked: await asked};
  },
  draw({history, asked}, parameters) {
    const chosen = v => v.mod_revision <= Number(parameters.show) && Number(parameters.show) <= v.read_at;
    const toggle = v => link('key', {...parameters, show: !chosen(v) && v.read_at}, chosen(v) ? 'Hide value' : 'Show value');
    return [
      path(history.path, parameters.revision),
      asked && shown(asked, history.versions.find(chosen)?.mod_revision ?? parameters.show),
      card(code(history.key), muted('newest first'),
        history.versions.length > 0 && table([
          {title: 'Changed at', cell: v => `revision ${v.mod_revision}`},
          {title: 'Version', numeric: true, cell: v => format.number(v.version)},
          {title: 'Size', numeric: true, cell: v => format.bytes(v.value_bytes)},
          {title: 'Lease', cell: v => v.lease ? leaseLink(v.lease) : muted('none')},
          {title: 'Value', cell: toggle},
        ], history.versions),
        ending(history, parameters)),
    ];
  },
};
