// A table that sorts, and its CSV.

const isNumber = (value) => typeof value === "number";
const isText = (value) => typeof value === "string";
// The server sends the digits of an integer that has more than a number here can hold.
const exact = (cells) => cells.map((cell) => (cell?.digits ? BigInt(cell.digits) : cell));

// Text that is a number, as printf() or an admin's column gives it: -20.50, €1,200 or 7.5%.
const AMOUNT = /^[-+]?\p{Sc}?\s?-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?\s?[%\p{Sc}]?$/u;
const amountIn = (value) => (isText(value) ? Number(value.replace(/[^-\d.]/g, "") || -Infinity) : value);

// One format for a column, so that its decimal points line up. An id or a year has no separators.
function formatFor(name, values) {
  const numbers = values.filter(isNumber);
  const places = [0, 2, 3, 4].find((n) => numbers.every((each) => Number(each.toFixed(n)) === each)) ?? 4;
  const isName = !places && (/(^|[_ .])(id|pk|code)$/i.test(name) || values.every((n) => n === null || isText(n) || (n > 1900 && n < 2200)));
  const fixed = new Intl.NumberFormat(locale, {
    minimumFractionDigits: places, maximumFractionDigits: places, useGrouping: !isName, signDisplay: "negative",
  });
  const tiny = new Intl.NumberFormat(locale, { maximumSignificantDigits: 4 });
  const vast = new Intl.NumberFormat(locale, { maximumSignificantDigits: 5, notation: "scientific" });
  return (value) => {
    if (value === null || isText(value)) return value ?? "–";
    if (!isNumber(value)) return fixed.format(value);
    // Written out, these would be digits that the number does not have, or a long row of zeros.
    if (Math.abs(value) >= 2 ** 53 || (value && Math.abs(value) < 1e-9)) return vast.format(value);
    return (value && places === 4 && Math.abs(value) < 0.01 ? tiny : fixed).format(value);
  };
}

class Table {
  static BATCH = 200; // Rows are added as the person scrolls, so that ten thousand open at once.

  constructor(frame, columns, rows) {
    Object.assign(this, { frame, columns, rows, original: rows, body: make("tbody") });
    this.kinds = columns.map((name, index) => {
      const values = rows.map((row) => row[index]).filter((value) => value !== null);
      const texts = values.filter(isText), areAmounts = texts.every((each) => !each || AMOUNT.test(each));
      return { format: formatFor(name, values), align: values.length && !texts.length ? "number" : "", areAmounts };
    });
    this.heads = columns.map((name, index) => {
      const button = make("button", {}, name);
      button.onclick = () => this.sort(index);
      return make("th", { scope: "col", class: this.kinds[index].align }, button);
    });
    const head = make("thead", {}, make("tr", {}, ...this.heads));
    frame.replaceChildren(make("table", { "aria-rowcount": rows.length + 1 }, head, this.body));
    frame.onscroll = () => frame.scrollTop + 3 * frame.clientHeight > frame.scrollHeight && this.addRows();
    // Before the browser scrolls, or End would stop at the last row so far.
    frame.onkeydown = ({ key }) => {
      if (key === "End") this.addRows(rows.length);
    };
    this.addRows();
  }

  addRows(count = Table.BATCH) {
    const start = this.body.children.length;
    for (const row of this.rows.slice(start, start + count)) {
      this.body.append(make("tr", {}, ...row.map((value, index) => this.cell(value, this.kinds[index]))));
    }
  }

  cell(value, { format, align }) {
    // Microseconds and long fractions are for the cell's title and the CSV.
    const shown = format(value).replace(/^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\.\d{6}$/, "$1");
    const cell = make("td", { class: align }, make("bdi", {}, shown));
    if (value === null) cell.classList.add("null");
    if (value?.length > 40) cell.classList.add("long");
    if (shown !== value) cell.title = value ?? say("null");
    return cell;
  }

  // Ascending, then descending, then as the query gave them. Cells with no value stay last.
  sort(index) {
    const order = { null: "ascending", ascending: "descending", descending: null }[this.heads[index].ariaSort];
    this.heads.forEach((head, each) => (head.ariaSort = each === index ? order : null));
    const collator = new Intl.Collator(locale, { numeric: true }), sign = order === "ascending" ? 1 : -1;
    const bySize = (a, b) => (a > b) - (a < b), { areAmounts } = this.kinds[index];
    const byKind = (a, b) => (isText(a) && isText(b) ? collator.compare(a, b) : isText(a) - isText(b) || bySize(a, b));
    const compare = ({ [index]: a }, { [index]: b }) => {
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * ((areAmounts && bySize(amountIn(a), amountIn(b))) || byKind(a, b));
    };
    this.rows = order ? this.original.toSorted(compare) : this.original;
    this.body.replaceChildren();
    this.frame.scrollTop = 0;
    this.addRows();
  }

  // By the rules of the file that query_data itself gives. See _as_csv() in builtin/query.py.
  csv() {
    const field = (value) => {
      if (value !== null && !isText(value)) return value;
      const text = value ?? "", isFormula = /^(?:[\s\0\x1c-\x1f\x85]*[=+\-@]|[\t\r\n])/.test(text.normalize("NFKC"));
      return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
    };
    const text = [this.columns, ...this.rows].map((row) => row.map(field).join(",") + "\r\n").join("");
    return /[^\0-\x7f]/.test(text) ? "\ufeff" + text : text;
  }
}
