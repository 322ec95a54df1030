// What the theme lacks: figures that enlarge, a cue where there is more to scroll to, light
// colours on paper, downloads from a file:// address, and a search that knows error messages.

function enlargeOnTap(image) {
  const open = () => {
    const dialog = document.createElement("dialog");
    dialog.className = "enlarged";
    dialog.setAttribute("aria-label", image.alt);
    dialog.innerHTML = '<button aria-label="Close">×</button>';
    const copy = dialog.appendChild(Object.assign(new Image(), { src: image.src, alt: image.alt }));
    // As large as fits the window, but no smaller than it was drawn.
    const fitted = Math.min(innerWidth, (innerHeight * image.width) / image.height) - 32;
    copy.style.width = `${Math.max(fitted, image.naturalWidth, image.width)}px`;
    dialog.onclick = () => dialog.close();
    dialog.onclose = () => dialog.remove();
    document.body.appendChild(dialog).showModal();
  };
  image.tabIndex = 0;
  image.addEventListener("click", open);
  image.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // or the same key would press the dialog's button
    open();
  });
}

// A diagram shrinks only so far that its text stays legible, and then scrolls.
function keepLegible(image) {
  const frame = Object.assign(document.createElement("span"), { className: "drawing" });
  image.replaceWith(frame);
  frame.append(image);
  const limit = () => frame.style.setProperty("--least", `${0.75 * image.naturalWidth}px`);
  image.complete ? limit() : image.addEventListener("load", limit);
}

function showWhereItScrolls(box) {
  const cue = Object.assign(document.createElement("span"), { className: "scroll-cue" });
  if (!box.matches("pre")) box.before(cue);
  const update = () => {
    const hidden = box.scrollWidth - box.clientWidth;
    cue.hidden = hidden <= 2;
    box.classList.toggle("more-left", box.scrollLeft > 2);
    box.classList.toggle("more-right", hidden - box.scrollLeft > 2);
  };
  box.addEventListener("scroll", update);
  const sizes = new ResizeObserver(update);
  for (const element of [box, box.firstElementChild]) if (element) sizes.observe(element);
}

function printInLightColours() {
  const root = document.documentElement.dataset;
  let onScreen = null;
  const change = (printing) => {
    if (printing) [onScreen, root.theme] = [onScreen ?? root.theme, "light"];
    else if (onScreen) [onScreen, root.theme] = [null, onScreen];
  };
  addEventListener("beforeprint", () => change(true));
  addEventListener("afterprint", () => change(false));
  matchMedia("print").addEventListener("change", (event) => change(event.matches));
}

// Called by the script that the build writes beside each file to download.
function saveFile(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

// A browser shows a local text file in place of saving it, whatever the link asks for.
function downloadThroughScript(link) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.head.append(Object.assign(document.createElement("script"), { src: `${link.href}.js` }));
  });
}

// Sphinx finds only pages that hold every word, and a real message has words of the user's own.
function widenSearch() {
  const plain = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();
  const escaped = (text) => Object.assign(document.createElement("p"), { textContent: text }).innerHTML;
  const quotes = (query, message) =>
    plain(message).split("…").every((part) => query.includes(part.trim())) ||
    (query.includes(" ") && plain(message).includes(query));

  // A result is [page, title, anchor, description, score, file], and the best comes last.
  const messages = (query) =>
    TROUBLESHOOTING.rows
      .filter((row) => quotes(plain(query), row.message))
      .map((row) => [
        TROUBLESHOOTING.page, `Troubleshooting > ${escaped(row.message)}`, `#${row.anchor}`,
        escaped(row.remedy), 100, "",
      ]);

  const nearest = (words) => {
    const pages = new Map();
    for (const word of words) {
      const results = Search.performTermsSearch(new Set([word]), new Set());
      for (const result of results) {
        result[4] = (pages.get(result[0])?.[4] ?? 0) + 1 / results.length; // rare words count most
        pages.set(result[0], result);
      }
    }
    return [...pages.values()].sort((a, b) => a[4] - b[4]).slice(-5);
  };

  const everyWord = Search._performSearch;
  Search._performSearch = (query, words, ...rest) => {
    const found = everyWord(query, words, ...rest);
    return [...(found.length ? found : nearest(words)), ...messages(query)];
  };
}

printInLightColours();
// This listener is added before Sphinx's own, which starts the search.
document.addEventListener("DOMContentLoaded", () => {
  const each = (selector, action) => document.querySelectorAll(selector).forEach(action);
  each(".bd-article img:not(a img)", enlargeOnTap);
  each(".bd-article img[src$='.svg']", keepLegible);
  each(
    ".bd-article :is(.pst-scrollable-table-container, .text_html, .formula, .drawing, pre)",
    showWhereItScrolls,
  );
  if (location.protocol === "file:") {
    each(".dropdown-download-buttons a:is([href$='.ipynb'], [href$='.md'])", downloadThroughScript);
  }
  if (typeof TROUBLESHOOTING !== "undefined") widenSearch();
});
