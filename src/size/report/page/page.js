"use strict";
// The data, the helpers that the other scripts share, and the top of the page.
// Names come from a binary, so they reach the page only as text nodes and canvas text.

const $ = (id) => document.getElementById(id);
const page = JSON.parse($("data").textContent);
const { symbols, parts, comparison } = page;

const numbers = new Intl.NumberFormat("en");
const threeDigits = new Intl.NumberFormat("en", { minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const count = (number) => numbers.format(number);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const signed = (size) => (size > 0 ? `+${bytes(size)}` : bytes(size));

function bytes(size) {
  const [scale, unit] = [[1e9, "GB"], [1e6, "MB"], [1e3, "KB"]].find(([scale]) => Math.abs(size) >= 0.9995 * scale) ?? [];
  return scale ? `${threeDigits.format(size / scale)} ${unit}` : `${size} B`;
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// Where each item starts, given how long each is; and then where the last ends.
function startsOf(lengths) {
  const starts = new Uint32Array(lengths.length + 1);
  for (let i = 0; i < lengths.length; i++) starts[i + 1] = starts[i] + lengths[i];
  return starts;
}

// Every symbol, group and row has these sums.
const noBytes = () => ({ installed: 0, download: 0, saved: 0, growth: 0, symbols: 0 });

function addBytes(sum, other) {
  sum.installed += other.installed;
  sum.download += other.download;
  sum.saved += other.saved;
  sum.growth += other.growth;
  sum.symbols += other.symbols;
}

const firstPart = startsOf(symbols.parts);

// The bytes of a symbol in each section.
function partsOf({ index }) {
  const found = [];
  for (let part = firstPart[index]; part < firstPart[index + 1]; part++) {
    const [installed, download] = [parts.installed[part], parts.download[part]];
    found.push({ name: page.texts[parts.section[part]], installed, download, saved: 0, growth: 0, symbols: 1 });
  }
  return found;
}

const leaves = symbols.name.map((name, index) => {
  const leaf = { name, index, parent: null, installed: 0, download: 0, saved: symbols.saved[index], growth: symbols.growth[index] ?? 0, symbols: 1 };
  for (let part = firstPart[index]; part < firstPart[index + 1]; part++) {
    leaf.installed += parts.installed[part];
    leaf.download += parts.download[part];
  }
  return leaf;
});

// A symbol's group, scope, generic, library or file, if it has one.
const textOf = (column, leaf) => page.texts[symbols[column][leaf.index]];
const hasSavings = leaves.some((leaf) => leaf.saved !== 0);
const hasLibraries = new Set(symbols.library).size > 1;

// The script of the rewrites adds to these.
const whenShown = [];
const whenSymbolChosen = [];

function addFigure(figure, caption) {
  $("figures").append(element("div", "", element("b", "", figure), caption));
}

function showOverview() {
  const { installed, download } = page.total;
  document.title = `${page.title}: macho-opt report`;
  $("title").textContent = page.title;
  addFigure(bytes(installed), `installed: ${count(installed)} bytes`);
  if (page.has_download) addFigure(bytes(download), "to download");
  if (comparison) {
    const change = ({ before, after }, what) => addFigure(signed(after - before), `${what}: ${after > before ? "+" : ""}${percent((after - before) / (before || 1))}`);
    $("subtitle").textContent = `against ${comparison.baseline}`;
    change(comparison.installed, "installed");
    if (comparison.download) change(comparison.download, "to download");
  }
  if (!page.rewrites) addFigure(percent(page.unexplained / (installed || 1)), "unexplained");
  if (page.unnamed > installed / 20) addFigure(percent(page.unnamed / installed), "in functions without names");
  for (const { passed, message } of page.checks) $("notes").append(element("li", passed ? "" : "alarm", message));
  for (const note of page.notes) $("notes").append(element("li", "", note));
}

function showSavings({ trials, advice }) {
  const measures = page.has_download ? ["installed", "download"] : ["installed"];
  const headings = measures.flatMap((measure) => [measure === "installed" ? "Installed" : "Download", "Change"]);
  const line = (trial) => {
    const figures = measures.flatMap((measure) => [bytes(trial[measure]), signed(trial[measure] - page.total[measure])]);
    return element("tr", "", ...figures.map((figure) => element("td", "number", figure)), element("td", "name", trial.command), element("td", "", trial.cost));
  };
  const head = element("tr", "", ...headings.map((text) => element("th", "number", text)), element("th", "", "Command"), element("th", "", "Cost"));
  if (trials.length) $("trials").append(element("thead", "", head), element("tbody", "", ...trials.map(line)));
  for (const one of advice) $("advice").append(element("li", "", `The build could save ${bytes(one.bytes)}. ${one.message}`));
  $("savings").hidden = false;
}

function showPage() {
  showOverview();
  if (page.savings) showSavings(page.savings);
  for (const show of whenShown) show();
}

