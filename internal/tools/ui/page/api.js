// Asks `tenure ui` for data, with the secret from its link.

// takeSecret moves the secret out of the address bar, where it could be seen or
// passed on. Unlike a cookie, this storage belongs to one port.
export function takeSecret() {
  const [, secret] = location.hash.match(/^#secret=(\w+)$/) ?? [];
  if (!secret) return;
  localStorage.setItem('secret', secret);
  history.replaceState(null, '', '#overview');
}

// address joins a name and those parameters that have a value.
export function address(name, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value);
  const query = String(new URLSearchParams(given)).replaceAll('%2F', '/');
  return query ? `${name}?${query}` : name;
}

export async function get(name, parameters) {
  let response;
  try {
    response = await fetch('api/' + address(name, parameters), {headers: {Authorization: 'Bearer ' + localStorage.getItem('secret')}});
  } catch {
    throw new Error('tenure ui does not answer. If it has stopped, start it again and open its new link.');
  }
  const body = await response.json().catch(() => ({error: response.statusText}));
  if (!response.ok) throw new Error(body.error);
  return body;
}
