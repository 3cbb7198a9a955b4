// The rewrites, below the sizes. The list of instructions draws only the rows that are in view.

const data = page.rewrites;
const { totals, texts, classes } = data;
const address = (offset) => `0x${(BigInt(data.base) + BigInt(offset)).toString(16)}`;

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
    [`${((400 * totals.total.removed) / (before || 1)).toFixed(2)}%`, `of ${count(before)} bytes of code`],
    ...(after === before ? [] : [[count(after), "bytes of code after"]]),
    ...Object.entries(totals.verdicts).map(([verdict, entries]) => [count(entries), captions[verdict] ?? verdict]),
  ];
  for (const [figure, caption] of figures) addFigure(figure, caption);
  const ranges = totals.protected.length ? [`protected ranges of code, which are never changed: ${count(totals.protected.length)}`] : [];
  for (const text of totals.unexplained) $("notes").append(element("li", "alarm", `unexplained: ${text}`));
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

// The list

const ROW_HEIGHT = 20;
const ROWS = 28;
// Browsers cap the height of an element, so a longer list scrolls faster.
const TALLEST = 8e6;
const removedFrom = new Int32Array(data.function_entries.length);
functionOf.forEach((f, entry) => (removedFrom[f] += data.entry_removed[entry]));
const byAddress = [...removedFrom.keys()].filter((f) => data.function_entries[f] > 0);
const FUNCTION_ORDERS = { address: byAddress, saved: byAddress.toSorted((a, b) => removedFrom[b] - removedFrom[a]) };
let chosenFunction = null;
let selected = [];
let firstRow = startsOf([]);

function chooseFunction(f) {
  chosenFunction = f;
  $("function").hidden = f === null;
  $("function").textContent = f === null ? "" : `× ${texts[data.function_name[f]].slice(0, 40)}`;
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
  selected = [];
  for (const f of chosenFunction === null ? FUNCTION_ORDERS[$("order").value] : [chosenFunction]) {
    for (let entry = firstEntry[f]; entry < firstEntry[f + 1]; entry++) {
      if (wanted[data.entry_class[entry]] && matches(entry)) selected.push(entry);
    }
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

// A symbol's details in the list of sizes lead to its instructions.
whenSymbolChosen.push((leaf) => {
  const offset = symbols.offset[leaf.index];
  const f = offset < 0 ? -1 : data.function_offset.indexOf(offset + Number(BigInt(page.base) - BigInt(data.base)));
  const onclick = (event) => {
    event.stopPropagation();
    chooseFunction(f);
    $("list").scrollIntoView({ block: "nearest" });
  };
  return data.function_entries[f] ? Object.assign(element("button", "", "Show its instructions"), { onclick }) : null;
});

$("list").onscroll = drawRows;
// The rows have one line each, so the whole of a name goes below them.
$("rows").onmouseover = ({ target }) => target.title && ($("whole").textContent = target.title);
$("function").onclick = () => chooseFunction(null);
for (const id of ["search", "verdict", "kind", "order"]) $(id).oninput = select;
$("reason").oninput = () => {
  $("verdict").value = "";
  select();
};
whenShown.push(showSummary, select);
