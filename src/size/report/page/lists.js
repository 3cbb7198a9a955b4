// The list under the treemap: the rows of one view, largest first, with whole names.

const ROWS_AT_ONCE = 100;
const VIEWS = {
  symbol: "Symbols",
  ...(symbols.generic.some((generic) => generic >= 0) && { generic: "Generics" }),
  group: "Groups",
  ...(hasLibraries && { library: "Libraries" }),
  section: "Sections",
  ...(page.holds_files && { file: "Files" }),
};

// What the reader has chosen. `generic` narrows the symbols to its instances, and `symbol` goes first, opened.
const chosen = { view: "symbol", order: null, generic: null, symbol: null };
let listed = [];

// The comparison covers the whole, so a part of the treemap is listed by its sizes.
const listsChanges = () => Boolean(comparison?.changes[chosen.view]) && $("changes").checked && zoomed === root && !chosen.generic && !chosen.symbol;

function leavesUnder(node, found = []) {
  for (const child of node.children) child.children ? leavesUnder(child, found) : found.push(child);
  return found;
}

function rowsOfView() {
  const { view, generic } = chosen;
  if (listsChanges()) return comparison.changes[view].map((row) => ({ ...row, growth: row.after - row.before }));
  const inside = leavesUnder(zoomed);
  if (view === "symbol") return generic === null ? inside : inside.filter((leaf) => textOf("generic", leaf) === generic);
  const sums = new Map();
  const add = (name, item) => addBytes(sums.get(name) ?? sums.set(name, { name, ...noBytes() }).get(name), item);
  for (const leaf of inside) {
    if (view === "section") partsOf(leaf).forEach((part) => add(part.name, part));
    else add(textOf(view, leaf), leaf);
  }
  return [...sums.values()].filter((row) => view !== "generic" || (row.name !== undefined && row.symbols > 1));
}

// Each column's heading, the field that it sorts by, and its text.
function columns() {
  if (listsChanges()) {
    const absent = comparison.floor ? `< ${bytes(comparison.floor)}` : "new";
    return [
      ["Change", "growth", (row) => signed(row.growth)],
      ["Before", "before", (row) => (row.before ? bytes(row.before) : absent)],
      ["After", "after", (row) => (row.after ? bytes(row.after) : "gone")],
    ];
  }
  const isOfSymbols = chosen.view !== "section";
  return [
    ["Installed", "installed", (row) => bytes(row.installed)],
    ["Share", "installed", (row) => percent(row.installed / root.installed)],
    page.has_download && ["Download", "download", (row) => bytes(row.download)],
    hasSavings && isOfSymbols && ["Saving", "saved", (row) => (row.saved ? bytes(row.saved) : "")],
    comparison && chosen.view === "symbol" && ["Change", "growth", (row) => (row.growth ? signed(row.growth) : "")],
    chosen.view !== "symbol" && isOfSymbols && ["Symbols", "symbols", (row) => count(row.symbols)],
  ].filter(Boolean);
}

function listRows() {
  const query = $("find").value.trim().toLowerCase();
  const shown = columns();
  const sorted = shown.find(([, field]) => field === chosen.order) ?? shown[0];
  const weight = (row) => (row === chosen.symbol ? Infinity : Math.abs(row[sorted[1]]));
  listed = rowsOfView().filter((row) => !query || row.name.toLowerCase().includes(query));
  listed.sort((a, b) => weight(b) - weight(a));

  const heading = (column) => {
    const button = Object.assign(element("button", "", column[0]), { onclick: () => choose({ order: column[1], symbol: null }) });
    return Object.assign(element("th", "number", button), { ariaSort: column === sorted ? "descending" : null });
  };
  $("sizes").replaceChildren(element("thead", "", element("tr", "", ...shown.map(heading), element("th", "", "Name"))), element("tbody", ""));
  for (const button of $("views").children) button.ariaPressed = button.value === chosen.view;
  Object.assign($("generic"), { hidden: chosen.generic === null, textContent: `× ${chosen.generic}` });
  const sum = (field) => listed.reduce((total, row) => total + row[field], 0);
  $("found").textContent = `${count(listed.length)} rows, ${listsChanges() ? signed(sum("growth")) : bytes(sum("installed"))}`;
  $("scroller").scrollTop = 0;
  showMoreRows();
}

function showMoreRows() {
  const [body, shown] = [$("sizes").tBodies[0], columns()];
  const line = (row) => {
    const name = element("td", "", element("div", "name", row.name));
    if (row === chosen.symbol) name.append(details(row));
    const cells = shown.map(([, , text]) => element("td", "number", text(row)));
    // A click that ends a selection of text is not meant to open anything.
    return Object.assign(element("tr", "", ...cells, name), { onclick: () => getSelection().isCollapsed && openRow(row, name) });
  };
  body.append(...listed.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE).map(line));
  $("more").hidden = body.rows.length === listed.length;
}

// Where a symbol belongs, and what its bytes are made of.
function details(leaf) {
  const places = ["file", "library", "group"].map((column) => textOf(column, leaf)).filter((name) => !name.startsWith("["));
  const sections = partsOf(leaf).sort((a, b) => b.installed - a.installed).map((part) => `${bytes(part.installed)} in ${part.name}`);
  const links = whenSymbolChosen.flatMap((offer) => offer(leaf) ?? []);
  return element("div", "details", element("div", "", places.join(" › ")), element("div", "", sections.join(" · ")), ...links);
}

function openRow(row, cell) {
  if (row.index !== undefined) {
    if (cell.childElementCount > 1) cell.lastChild.remove();
    else cell.append(details(row));
  } else if (chosen.view === "generic") {
    choose({ view: "symbol", generic: row.name });
  } else if (chosen.view === "group" || chosen.view === "library") {
    $("grouping").selectedIndex = chosen.view === "group" ? 0 : 1;
    chosen.view = "symbol";
    buildTree();
    zoomTo(root.named.get(row.name) ?? root);
  }
}

function choose(choices) {
  Object.assign(chosen, choices);
  listRows();
}

function chooseSymbol(symbol) {
  $("find").value = "";
  choose({ view: "symbol", generic: null, symbol });
  $("scroller").scrollIntoView({ block: "nearest" });
}

// The buttons must exist before the treemap first asks for the list.
whenShown.unshift(() => {
  for (const [view, text] of Object.entries(VIEWS)) {
    $("views").append(Object.assign(element("button", "", text), { value: view, onclick: () => choose({ view, generic: null, symbol: null }) }));
  }
  if (page.rewrites && hasSavings) chosen.order = "saved";
  $("changes-label").hidden = !comparison;
  $("find").oninput = $("changes").oninput = () => choose({ symbol: null });
  $("generic").onclick = () => choose({ view: "generic", generic: null });
  $("more").onclick = showMoreRows;
});

