// What a frame shows: its text, piece by piece, and what can be acted on. Nothing is cut in the
// middle, since part of a secret could not be masked.
(everything) => {
  const SEALED = Symbol.for("carl.sealed");
  const ACTIVE =
    "a[href],button,input,select,textarea,summary,[onclick],[contenteditable]:not([contenteditable=false])," +
    "[tabindex]:not([tabindex^='-']),[role=button],[role=link],[role=checkbox],[role=radio],[role=tab]," +
    "[role=menuitem],[role=option],[role=switch],[role=textbox],[role=combobox]";
  const pieces = [], holders = [], elements = [], nodes = [], sealed = [];
  let size = 0, cut = false;
  const add = (text, holder) => {
    size += text.length;
    pieces.push(text);
    holders.push(holder);
  };
  // Sites hide a checkbox and draw their own in its label, which is then the thing to click.
  const isDrawnByLabel = (el) =>
    el?.localName === "input" && ["checkbox", "radio"].includes(el.type) &&
    (el.offsetWidth <= 1 || !el.checkVisibility({ opacityProperty: true, visibilityProperty: true })) &&
    [...el.labels].some((it) => it.offsetWidth > 1);
  // A label may hold its list, whose options are no part of the name.
  const words = (label, el) =>
    !label || (label === el && el.localName === "select") ? "" :
    label !== el && label.contains(el) ? [...label.childNodes].map((it) => words(it, el)).join("") :
    label.nodeType === 3 ? label.data : label.innerText || "";
  const describe = (el, usual) => {
    const tag = el.localName, type = tag === "input" ? el.type : "";
    const attribute = (name) => Element.prototype.getAttribute.call(el, name);
    const pressed = ["submit", "button", "reset", "image"].includes(type);
    const ticked = ["checkbox", "radio"].includes(type);
    const field = ["input", "textarea", "select"].includes(tag);
    const labels = (attribute("aria-labelledby") || "").split(" ").map((id) => el.getRootNode().getElementById(id));
    const name =
      [...labels, ...(el.labels || [])].map((it) => words(it, el)).join(" ").trim() ||
      attribute("aria-label") || (pressed ? el.value || el.alt || type : field ? "" : el.innerText) ||
      attribute("placeholder") || attribute("title") || el.querySelector("img")?.alt ||
      el.querySelector("svg title")?.textContent || attribute("name");
    const role =
      attribute("role") || (pressed ? "button" : ticked ? type : type ? `${type} field` : "") ||
      (tag === "a" ? "link" : el.isContentEditable ? "textbox" : usual ? tag : "clickable");
    const states = [];
    let value = field && !pressed && !ticked ? el.value : "";
    if (tag === "select") value = [...el.selectedOptions].map((it) => it.label).join(", ");
    if (value && (type === "password" || el[SEALED])) value = "[secret]";
    if (el.checked || attribute("aria-checked") === "true") states.push("checked");
    if (el.disabled) states.push("disabled");
    const options = tag === "select" ? [...el.options].map((it) => it.label) : [];
    const link = tag === "a" && /^https?:/.test(el.href) ? String(el.href) : "";
    size += (name || "").length + value.length + link.length;
    return { role, name: name || "", value, states, options, link };
  };
  const walk = (node, parent, look) => {
    if (size > 2e6) return (cut = true);
    if (node.nodeType === 3) {
      if (look.visibility !== "visible" && !everything) return;
      return add(look.whiteSpace.startsWith("pre") ? node.data : node.data.replace(/\s+/g, " "), parent);
    }
    if (node.nodeType !== 1) return;
    const style = getComputedStyle(node), tag = node.localName;
    if (style.display !== "contents" && !Element.prototype.checkVisibility.call(node)) return;
    if (tag === "noscript" || tag === "iframe") return;
    const gap = style.display === "table-cell" ? "\t" : /^(inline|contents)/.test(style.display) && tag !== "br" ? "" : "\n";
    if (gap === "\n") add(gap, null);
    else if (tag === "button" && !everything && /\S$/.test(pieces.at(-1) ?? "")) add(" ", null);
    const usual = Element.prototype.matches.call(node, ACTIVE);
    // A script's listener can't be seen, but the hand that the site shows over it can.
    const hand = style.cursor === "pointer" && look?.cursor !== "pointer";
    const control = tag === "label" ? node.control : null;
    const active = control ? isDrawnByLabel(control) : (usual || hand) && !isDrawnByLabel(node);
    if (style.visibility === "visible" && active) {
      if (elements.length < 5000) nodes.push(node), elements.push(describe(control ?? node, usual));
      else cut = true;
    }
    if (everything) {
      if (node[SEALED] && node.value) sealed.push(node);
      const drawn = ["::before", "::after"].map((part) => getComputedStyle(node, part).content);
      const options = tag === "select" ? [...node.options].map((it) => it.label) : [];
      for (const each of [node.value, node.placeholder, node.alt, ...options, ...drawn])
        if (typeof each === "string" && each && each !== "none") add(each, node);
    }
    if (tag !== "textarea" && tag !== "select") {
      const assigned = tag === "slot" ? node.assignedNodes() : [];
      const closed = tag === "details" && !node.open;
      for (const child of assigned.length ? assigned : (node.shadowRoot || node).childNodes)
        if (!closed || child.localName === "summary") walk(child, node, style);
    }
    if (gap) add(gap, null);
  };
  if (document.documentElement) walk(document.documentElement, null, null);
  return { pieces, holders, elements, nodes, sealed, cut };
}
