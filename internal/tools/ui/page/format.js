// Spells numbers and times for people.

export const number = n => Math.round(n).toLocaleString('en');

export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? '' : 's'}`;

export const rate = n => n < 10 && n > 0 ? n.toFixed(1) : number(n);

export function bytes(n) {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];
  while (n >= 1024 && units.length > 1) {
    n /= 1024;
    units.shift();
  }
  return `${n.toFixed(n < 100 && units[0] !== 'B' ? 1 : 0)} ${units[0]}`;
}

export function span(seconds) {
  if (seconds < 0.01) return `${Number((seconds * 1000).toFixed(1))} ms`;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.round(seconds);
  const pair = (big, bigUnit, small, smallUnit) => `${Math.floor(big)} ${bigUnit}` + (small >= 1 ? ` ${Math.floor(small)} ${smallUnit}` : '');
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return pair(whole / 60, 'min', whole % 60, 's');
  if (whole < 86400) return pair(whole / 3600, 'h', whole % 3600 / 60, 'min');
  return pair(whole / 86400, 'd', whole % 86400 / 3600, 'h');
}

export const left = seconds => seconds < 0 ? `${span(-seconds)} overdue` : `${span(seconds)} left`;

// since takes both times from the cluster, whose clock may differ from the browser's.
export const since = (time, now) => span(Math.max(new Date(now) - new Date(time), 0) / 1000);

export const moment = (time, now) => `${time.replace('T', ' ').replace('Z', ' UTC')}, ${since(time, now)} ago`;
