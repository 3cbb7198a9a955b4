// The treemap. Zooming in on a part of it narrows the list to that part too.

const HEADING = 17;
const LINE = 13;
// Cells are laid out this many times as wide as they are high, so that their names fit.
const ASPECT = 3;
// In square pixels. Anything smaller would have no room for a name, so it goes into one cell with its like.
const SMALLEST_AREA = 900;

// The levels of the tree above the symbols. One that a symbol lacks is passed over.
const inGroup = (leaf) => [textOf("group", leaf), textOf("scope", leaf)];
const GROUPINGS = {
  "crate, module, namespace or class": (leaf) => {
    const [group, scope] = inGroup(leaf);
    const library = textOf("library", leaf);
    return [group, scope ?? (group === "[no namespace]" && !library.startsWith("[") ? library : undefined)];
  },
  ...(hasLibraries && { library: (leaf) => [textOf("library", leaf), ...inGroup(leaf)] }),
  ...(page.holds_files && { file: (leaf) => [...textOf("file", leaf).split("/"), ...(symbols.parts[leaf.index] > 1 || symbols.offset[leaf.index] >= 0 ? inGroup(leaf) : [])] }),
};

let root;
let zoomed;
let cells = [];

function buildTree() {
  const group = (name, parent) => ({ name, parent, ...noBytes(), children: [], named: new Map() });
  const child = (parent, name) => {
    if (name === undefined) return parent;
    if (!parent.named.has(name)) {
      parent.named.set(name, group(name, parent));
      parent.children.push(parent.named.get(name));
    }
    return parent.named.get(name);
  };
  root = group(page.title, null);
  const levelsOf = GROUPINGS[$("grouping").value];
  for (const leaf of leaves) {
    leaf.parent = levelsOf(leaf).reduce(child, root);
    leaf.parent.children.push(leaf);
    for (let node = leaf.parent; node; node = node.parent) addBytes(node, leaf);
  }
  // The symbols that are gone have no place here, but the comparison of the groups counts them.
  if (comparison && levelsOf === Object.values(GROUPINGS)[0]) {
    const changes = new Map((comparison.changes.group ?? []).map(({ name, before, after }) => [name, after - before]));
    for (const node of root.children) node.growth = changes.get(node.name) ?? 0;
  }
  zoomTo(root);
}

function zoomTo(node) {
  zoomed = node;
  const steps = [];
  for (let step = node; step; step = step.parent) {
    steps.unshift(Object.assign(element("button", "", step.name), { onclick: () => zoomTo(step), disabled: step === node }));
  }
  $("trail").replaceChildren(...steps);
  $("tip").hidden = true;
  drawMap();
  listRows();
}

// Lays a group's children out in strips along the shorter side, each cell as near to its shape as it gets.
function layOut(group, x, y, width, height) {
  const area = $("area").value;
  const sorted = group.children.filter((node) => node[area] > 0).sort((a, b) => b[area] - a[area]);
  const isLarge = (node) => (node[area] * width * height) / group[area] >= SMALLEST_AREA;
  // The group that is zoomed in on shows some of its children, however small they all are.
  const nodes = sorted.filter((node, rank) => isLarge(node) || (group === zoomed && group.parent && rank < 100));
  const rest = { name: `${count(sorted.length - nodes.length)} more`, parent: group, children: sorted.slice(nodes.length), isRest: true, ...noBytes() };
  for (const node of rest.children) addBytes(rest, node);
  const scale = (width * height) / ASPECT / group[area];
  if (rest.children.length) {
    // The rest is cut off the far end first, since it may be larger than any other cell.
    const [last, share] = [rest.children.length > 1 ? rest : rest.children[0], rest[area] / group[area]];
    const [restWidth, restHeight] = width > height ? [width * share, height] : [width, height * share];
    place(last, x + width - restWidth, y + height - restHeight, restWidth, restHeight);
    if (width > height) width -= restWidth;
    else height -= restHeight;
  }
  width /= ASPECT;
  for (let start = 0, end = 0; start < nodes.length; start = end) {
    const side = Math.min(width, height);
    const worst = (sum, last) => Math.max(...[nodes[start], last].map((node) => {
      const ratio = (side * side * node[area]) / (sum * sum * scale);
      return Math.max(ratio, 1 / ratio);
    }));
    let sum = nodes[end++][area];
    while (end < nodes.length && worst(sum + nodes[end][area], nodes[end]) <= worst(sum, nodes[end - 1])) sum += nodes[end++][area];
    const depth = (sum * scale) / side;
    let along = 0;
    for (const node of nodes.slice(start, end)) {
      const length = (side * node[area]) / sum;
      if (width >= height) place(node, x, y + along, depth * ASPECT, length);
      else place(node, x + along * ASPECT, y, length * ASPECT, depth);
      along += length;
    }
    if (width >= height) [x, width] = [x + depth * ASPECT, width - depth];
    else [y, height] = [y + depth, height - depth];
  }
}

function place(node, x, y, width, height) {
  // A group that holds only its namesake, such as the padding, is drawn as that.
  if (node.children?.length === 1 && node.children[0].name.endsWith(node.name)) [node] = node.children;
  const open = node.children && !node.isRest && width > 120 && height > 4 * HEADING;
  cells.push({ node, x, y, width, height, open });
  if (open) layOut(node, x + 2, y + HEADING, width - 4, height - HEADING - 2);
}

// A function that gives a node's colour and how strong it is, and the legend of that.
function colouring(style) {
  const [good, bad] = ["--good", "--bad"].map((name) => style.getPropertyValue(name));
  const ramp = (from, to) => Object.assign(element("i", ""), { style: `background: linear-gradient(to right, ${from}, var(--none), ${to})` });
  if ($("colour").value === "saving") {
    // Four times the share that the whole loses gets the full colour.
    const full = Math.min(1, (4 * root.saved) / root.installed) || 0.01;
    const legend = ["Share removed: 0", ramp("var(--none)", good), percent(full)];
    return { legend, tint: (node) => [good, Math.max(0, node.saved / node.installed / full)] };
  }
  if ($("colour").value === "growth") {
    const tint = (node) => [node.growth > 0 ? bad : good, Math.sqrt(Math.abs(node.growth) / node.installed)];
    return { legend: ["shrank", ramp(good, bad), "grew or new"], tint };
  }
  const area = $("area").value;
  const hues = new Map([...zoomed.children].sort((a, b) => b[area] - a[area]).map((node, rank) => [node, (210 + 137.5 * rank) % 360]));
  const tint = (node) => {
    while (node && !hues.has(node)) node = node.parent;
    return node ? [`hsl(${hues.get(node)} 65% 52%)`, 0.38] : [good, 0];
  };
  return { legend: [], tint };
}

// What is left of a symbol's name where the heading above it already says the start.
function shortName({ name, parent }) {
  const start = [`${parent.name}::`, `${parent.name}: `].find((text) => name.slice(0, 120).includes(text));
  return start && !/^[<[]/.test(name) ? name.slice(name.indexOf(start) + start.length) : name;
}

// The name takes as many lines as there is room for, and the size follows if any is left.
function drawLabel(pen, { node, x, y, width, height, open }) {
  pen.font = `${node.children && !node.isRest ? "600 " : ""}11px system-ui, sans-serif`;
  const size = bytes(node[$("area").value]);
  const text = (open ? `${node.name}  ${size}` : shortName(node)).slice(0, 400);
  const fitting = Math.max(2, Math.floor(((width - 6) * text.length) / pen.measureText(text).width) || 0);
  // A name that nearly fits is squeezed, which reads better than a line of one letter.
  const letters = text.length <= 1.3 * fitting ? Math.max(fitting, text.length) : fitting;
  const room = open ? 1 : Math.floor((height - 1) / LINE) || 1;
  const lines = [];
  for (let at = 0; at < text.length && lines.length < Math.min(room, 4); at += letters) lines.push(text.slice(at, at + letters));
  if (lines.length * letters < text.length) lines.push(`${lines.pop().slice(0, -1)}…`);
  if (lines.length < room) lines.push(size);
  // A cell of many small things names the largest of them.
  for (const child of node.isRest && width > 170 ? node.children.slice(0, Math.max(0, room - lines.length)) : []) {
    const line = `${bytes(child[$("area").value])}  ${shortName(child)}`;
    lines.push(line.length > letters ? `${line.slice(0, letters - 1)}…` : line);
  }
  lines.forEach((line, index) => pen.fillText(line, x + 3, y + (open ? 12 : 11) + index * LINE, width - 5));
}

function drawMap() {
  const canvas = $("map");
  const { clientWidth, clientHeight } = canvas;
  [canvas.width, canvas.height] = [clientWidth * devicePixelRatio, clientHeight * devicePixelRatio];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const [panel, none, line, ink] = ["panel", "none", "line", "ink"].map((name) => style.getPropertyValue(`--${name}`));
  const { legend, tint } = colouring(style);
  pen.scale(devicePixelRatio, devicePixelRatio);
  cells = [];
  if (zoomed[$("area").value] > 0) layOut(zoomed, 0, 0, clientWidth, clientHeight);
  for (const cell of cells) {
    const { node, x, y, width, height, open } = cell;
    const fill = (fillStyle, globalAlpha) => Object.assign(pen, { fillStyle, globalAlpha }).fillRect(x, y, width - 1, height - 1);
    const [colour, strength] = tint(node);
    fill(open ? panel : none, 1);
    fill(colour, Math.min(1, strength || 0) * (open ? 0.35 : 1));
    Object.assign(pen, { fillStyle: ink, strokeStyle: line, globalAlpha: 1 });
    pen.strokeRect(x + 0.5, y + 0.5, width - 1, height - 1);
    if (width >= 30 && height >= LINE) drawLabel(pen, cell);
  }
  $("legend").replaceChildren(...legend);
}

const nodeAt = ({ offsetX, offsetY }) =>
  cells.findLast(({ x, y, width, height }) => offsetX >= x && offsetX < x + width && offsetY >= y && offsetY < y + height)?.node;

function describe(node) {
  const facts = [`${count(node.installed)} bytes, ${percent(node.installed / root.installed)}`];
  if (page.has_download) facts.push(`${bytes(node.download)} to download`);
  if (node.saved) facts.push(`${bytes(node.saved)} can be removed`);
  if (node.growth) facts.push(`${signed(node.growth)} since the baseline`);
  if (node.symbols > 1) facts.push(`${count(node.symbols)} symbols`);
  return facts.join(" · ");
}

$("map").onmousemove = (event) => {
  const [node, tip] = [nodeAt(event), $("tip")];
  tip.hidden = !node;
  if (!node) return;
  tip.replaceChildren(element("div", "name", node.name), element("div", "faint", describe(node)));
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, Math.min(event.clientY + 16, innerHeight - tip.offsetHeight))}px`;
};
$("map").onmouseleave = () => ($("tip").hidden = true);
$("map").onclick = (event) => {
  const node = nodeAt(event);
  if (node?.index !== undefined) chooseSymbol(node);
  else if (node) zoomTo(node);
};

whenShown.push(() => {
  const offer = (id, options) => $(id).append(...options.filter(Boolean).map((text) => new Option(text)));
  offer("grouping", Object.keys(GROUPINGS));
  offer("area", ["installed", page.has_download && "download"]);
  offer("colour", [comparison && "growth", hasSavings && "saving", "group"]);
  if (page.holds_files) $("grouping").value = "file";
  $("grouping").oninput = buildTree;
  $("area").oninput = $("colour").oninput = drawMap;
  addEventListener("resize", drawMap);
  matchMedia("(prefers-color-scheme: dark)").onchange = drawMap;
  buildTree();
});

