// Figures, levels and statuses, as the page shows them.

import { h } from "./dom.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (number) => (number < 10_000 ? number.toLocaleString("en") : compact.format(number));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const dollars = (cost) => `$${cost.toFixed(cost && cost < 1 ? 4 : 2)}`;
export const words = (name) => name.replaceAll("_", " ");

export function duration(seconds) {
  if (seconds < 59.95) return `${Number(seconds.toFixed(seconds < 1 ? 2 : 1))} s`;
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  return hours ? `${hours} h ${minutes} min` : `${minutes} min${whole % 60 ? ` ${whole % 60} s` : ""}`;
}

export const levelBadge = (level) => h("span.level", { "data-level": level }, level);
export const statusBadge = (status) => h("span.status", { "data-status": status }, words(status));
