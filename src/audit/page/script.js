"use strict";
// Names come from a binary, so they reach the page only as text nodes and canvas text.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { totals, texts, classes } = data;
const numbers = new Intl.NumberFormat("en");
const count = (number) => numbers.format(number);
const percent = (share) => `${(100 * share).toFixed(2)}%`;
const address = (offset) => `0x${(BigInt(data.base) + BigInt(offset)).toString(16)}`;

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

const firstEntry = startsOf(data.function_entries);
const firstWord = startsOf(data.entry_words);
const functionOf = new Uint32Array(data.entry_class.length);
data.function_entries.forEach((_, f) => functionOf.fill(f, firstEntry[f], firstEntry[f + 1]));
const offsetOf = (entry) => data.function_offset[functionOf[entry]] + data.entry_offset[entry];

// The summary

function showSummary() {
  document.title = `${totals.title}: macho-opt report`;
  $("title").textContent = totals.title;
  $("subtitle").textContent = { null: "macho-opt audit", true: "The code is the same", false: "The code differs" }[totals.same_code];
  const { before, after } = totals.code;
  const captions = { vouched: "rest on a hint", left: "left alone" };
  const figures = [
    [count(totals.total.removed), "instructions removed"],
    [percent((totals.total.removed * 4) / (before || 1)), `of ${count(before)} bytes of code`],
    ...(after === before ? [] : [[count(after), "bytes of code after"]]),
    ...Object.entries(totals.verdicts).map(([verdict, entries]) => [count(entries), captions[verdict] ?? verdict]),
  ];
  $("figures").append(...figures.map(([figure, caption]) => element("div", "", element("b", "", figure), caption)));
  const ranges = totals.protected.length ? [`protected ranges of code, which are never changed: ${count(totals.protected.length)}`] : [];
  for (const text of totals.unexplained) $("notes").append(element("li", "unexplained", `unexplained: ${text}`));
  for (const text of [...totals.notes, ...ranges]) $("notes").append(element("li", "", text));
  showTable("kind", ["Kind", "Entries", "Rewritten", "Removed"], totals.kinds.map((row) => [row.kind, row.entries, row.rewritten, row.removed]));
  showTable("reason", ["Reason", "Entries", "Meaning"], totals.reasons.map((row) => [row.reason, row.count, row.explanation ?? row.verdict]));
  const verdicts = Object.keys(totals.verdicts).map((verdict) => new Option(verdict));
  $("verdict").append(new Option("Any verdict", ""), new Option("Changed", "changed"), ...verdicts);
  if (totals.total.rewritten > 0) $("verdict").value = "changed";
}

// Fills a table and the filter of the same name. A click on a row sets the filter.
function showTable(filter, headings, rows) {
  const style = (column) => (typeof rows[0]?.[column] === "number" ? "number" : "");
  const line = (tag, cells) => element("tr", "", ...cells.map((cell, i) => element(tag, style(i), typeof cell === "number" ? count(cell) : cell)));
  const choose = (value) => {
    $("verdict").value = $("kind").value = $("reason").value = "";
    $(filter).value = value;
    select();
    $("list").scrollIntoView({ block: "nearest" });
  };
  const body = rows.map((cells) => Object.assign(line("td", cells), { onclick: () => choose(cells[0]) }));
  $(`${filter}s`).append(element("thead", "", line("th", headings)), element("tbody", "", ...body));
  $(filter).append(new Option(`Any ${filter}`, ""), ...rows.map(([name]) => new Option(name)));
}

// The picture

const HEADING = 17;
const SMALLEST_AREA = 24;
let cells = [];
let zoomed = buildTree();
// Four times the image's own share gets the full colour.
const fullShare = Math.min(1, (4 * zoomed.saved) / zoomed.size) || 0.01;

// Libraries hold objects, and objects hold functions.
function buildTree() {
  const group = (name, parent) => ({ name, parent, size: 0, saved: 0, children: [], named: new Map() });
  const child = (parent, name) => {
    if (!parent.named.has(name)) {
      parent.named.set(name, group(name, parent));
      parent.children.push(parent.named.get(name));
    }
    return parent.named.get(name);
  };
  const root = group(totals.title, null);
  const owners = data.owners.map((name) => (/^(.+)\((.+)\)$/.exec(name)?.slice(1) ?? [name]).reduce(child, root));
  data.function_size.forEach((size, f) => {
    const parent = owners[data.function_owner[f]] ?? (owners.length ? child(root, "from the linker") : root);
    let saved = 0;
    for (let entry = firstEntry[f]; entry < firstEntry[f + 1]; entry++) saved += 4 * data.entry_removed[entry];
    parent.children.push({ name: texts[data.function_name[f]], parent, size, saved, function: f });
    for (let node = parent; node; node = node.parent) {
      node.size += size;
      node.saved += saved;
    }
  });
  return root;
}

// Lays a group's children out in strips along the shorter side, each as near to squares as it gets.
function layOut(group, x, y, width, height) {
  const scale = (width * height) / group.size;
  const nodes = group.children.filter((node) => node.size * scale >= SMALLEST_AREA).sort((a, b) => b.size - a.size);
  const rest = (field) => nodes.reduce((left, node) => left - node[field], group[field]);
  if (rest("size") > 0) nodes.push({ name: "smaller pieces", size: rest("size"), saved: rest("saved"), parent: group });
  for (let start = 0, end = 0; start < nodes.length; start = end) {
    const side = Math.min(width, height);
    const worst = (sum, last) => Math.max(...[nodes[start], last].map(({ size }) => {
      const ratio = (side * side * size) / (sum * sum * scale);
      return Math.max(ratio, 1 / ratio);
    }));
    let sum = nodes[end++].size;
    while (end < nodes.length && worst(sum + nodes[end].size, nodes[end]) <= worst(sum, nodes[end - 1])) sum += nodes[end++].size;
    const depth = (sum * scale) / side;
    let along = 0;
    for (const node of nodes.slice(start, end)) {
      const length = (side * node.size) / sum;
      if (width >= height) place(node, x, y + along, depth, length);
      else place(node, x + along, y, length, depth);
      along += length;
    }
    if (width >= height) [x, width] = [x + depth, width - depth];
    else [y, height] = [y + depth, height - depth];
  }
}

function place(node, x, y, width, height) {
  const open = node.children && width > 50 && height > 2.5 * HEADING;
  cells.push({ node, x, y, width, height, open });
  if (open) layOut(node, x + 1, y + HEADING, width - 3, height - HEADING - 2);
}

function drawMap() {
  const canvas = $("map");
  const { clientWidth, clientHeight } = canvas;
  [canvas.width, canvas.height] = [clientWidth * devicePixelRatio, clientHeight * devicePixelRatio];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const [panel, none, most, ink] = ["panel", "none", "most", "ink"].map((name) => style.getPropertyValue(`--${name}`));
  pen.scale(devicePixelRatio, devicePixelRatio);
  cells = [];
  if (zoomed.size > 0) place(zoomed, 0, 0, clientWidth, clientHeight);
  for (const { node, x, y, width, height, open } of cells) {
    const fill = (colour, alpha) => Object.assign(pen, { fillStyle: colour, globalAlpha: alpha }).fillRect(x, y, width - 1, height - 1);
    fill(open ? panel : none, 1);
    if (!open) fill(most, Math.max(0, Math.min(1, node.saved / node.size / fullShare)));
    if (width < 48 || height < HEADING) continue;
    Object.assign(pen, { fillStyle: ink, globalAlpha: 1, font: `${open ? "bold " : ""}11px system-ui, sans-serif` });
    const letters = Math.floor(width / 7) - 1;
    pen.fillText(node.name.length > letters ? `${node.name.slice(0, letters)}…` : node.name, x + 3, y + 12, width - 6);
  }
  $("scale").textContent = percent(fullShare);
  $("up").hidden = !zoomed.parent;
}

const nodeAt = ({ offsetX, offsetY }) =>
  cells.findLast(({ x, y, width, height }) => offsetX >= x && offsetX < x + width && offsetY >= y && offsetY < y + height)?.node;

$("map").onmousemove = (event) => {
  const node = nodeAt(event);
  if (node) $("hover").textContent = `${count(node.size)} bytes, ${count(node.saved / 4)} instructions removed (${percent(node.saved / node.size)}): ${node.name}`;
};
$("map").onclick = (event) => {
  const node = nodeAt(event);
  if (node?.function !== undefined) {
    chooseFunction(node.function);
    $("list").scrollIntoView({ block: "nearest" });
  } else if (node) {
    zoomed = node.children ? node : node.parent;
    drawMap();
  }
};
$("up").onclick = () => {
  zoomed = zoomed.parent;
  drawMap();
};

// The list

const ROW_HEIGHT = 20;
const ROWS = 28;
// Browsers cap the height of an element, so a longer list scrolls faster.
const TALLEST = 8e6;
let chosenFunction = null;
let selected = [];
let firstRow = startsOf([]);

function chooseFunction(f) {
  chosenFunction = f;
  $("chosen").hidden = f === null;
  $("chosen").textContent = f === null ? "" : `× ${texts[data.function_name[f]].slice(0, 40)}`;
  select();
}

// A test of whether an entry holds the text, or starts at the address that it spells.
function searchFor(query) {
  if (!query) return () => true;
  const hits = texts.map((text) => text.toLowerCase().includes(query));
  const offset = /^(0x)?[0-9a-f]+$/.test(query) ? Number(BigInt(`0x${query.replace("0x", "")}`) - BigInt(data.base)) : NaN;
  return (entry) => {
    for (let word = firstWord[entry]; word < firstWord[entry + 1]; word++) {
      if (hits[data.word_before[word]] || hits[data.word_after[word]] || offsetOf(entry) + data.word_offset[word] === offset) return true;
    }
    const f = functionOf[entry];
    return hits[data.function_name[f]] || hits[data.function_aliases[f]] || hits[data.entry_referent[entry]] || offsetOf(entry) === offset;
  };
}

function select() {
  const [verdict, kind, reason] = ["verdict", "kind", "reason"].map((id) => $(id).value);
  const hasVerdict = (one) => (verdict === "changed" ? one.verdict !== "left" : !verdict || one.verdict === verdict);
  const wanted = classes.map((one) => hasVerdict(one) && (!kind || one.kind === kind) && (!reason || one.reason === reason));
  const matches = searchFor($("search").value.trim().toLowerCase());
  const [start, end] = chosenFunction === null ? [0, functionOf.length] : firstEntry.subarray(chosenFunction);
  selected = [];
  for (let entry = start; entry < end; entry++) {
    if (wanted[data.entry_class[entry]] && matches(entry)) selected.push(entry);
  }
  firstRow = startsOf(selected.map((entry) => 1 + data.entry_words[entry]));
  $("count").textContent = `${count(selected.length)} of ${count(functionOf.length)}`;
  $("spacer").style.height = `${Math.min(TALLEST, Math.max(0, firstRow.at(-1) - ROWS) * ROW_HEIGHT)}px`;
  $("list").scrollTop = 0;
  drawRows();
}

const cell = (className, text, title = text) => Object.assign(element("span", className, text), { title });

function entryRow(entry) {
  const { kind, verdict, reason, explanation } = classes[data.entry_class[entry]];
  const [name, aliases] = [data.function_name, data.function_aliases].map((column) => texts[column[functionOf[entry]]]);
  const saved = data.entry_words[entry] === 0 && data.entry_removed[entry] !== 0 ? `, ${4 * data.entry_removed[entry]} bytes saved` : "";
  const why = texts[data.entry_detail[entry]] || explanation || verdict;
  return element("div", "entry", cell("faint", address(offsetOf(entry))), cell("name", aliases ? `${name}; ${aliases}` : name), cell("", kind),
    cell("", texts[data.entry_referent[entry]]), cell(verdict, `${verdict}${reason ? `: ${reason}` : ""}${saved}`, why));
}

function wordRow(entry, word) {
  const [before, after] = [texts[data.word_before[word]], texts[data.word_after[word]]];
  const sides = after ? [cell("before", before), cell("after", after)] : [cell("", before), cell("faint", "unchanged")];
  return element("div", "", cell("faint", address(offsetOf(entry) + data.word_offset[word])), ...sides);
}

function drawRows() {
  const { scrollTop, scrollHeight, clientHeight } = $("list");
  const total = firstRow.at(-1);
  const top = Math.round(Math.max(0, total - ROWS) * Math.min(1, Math.max(0, scrollTop) / (scrollHeight - clientHeight) || 0));
  let index = 0;
  for (let step = 1 << 30; step > 0; step >>= 1) {
    if (firstRow[index + step] <= top) index += step;
  }
  const rows = [];
  for (let row = top; row < Math.min(total, top + ROWS); row++) {
    if (row === firstRow[index + 1]) index++;
    const [entry, within] = [selected[index], row - firstRow[index]];
    rows.push(within === 0 ? entryRow(entry) : wordRow(entry, firstWord[entry] + within - 1));
  }
  $("rows").replaceChildren(...rows);
}

$("list").onscroll = drawRows;
$("chosen").onclick = () => chooseFunction(null);
for (const id of ["search", "verdict", "kind"]) $(id).oninput = select;
$("reason").oninput = () => {
  $("verdict").value = "";
  select();
};
addEventListener("resize", drawMap);
matchMedia("(prefers-color-scheme: dark)").onchange = drawMap;

showSummary();
drawMap();
select();
performance.mark("drawn");
