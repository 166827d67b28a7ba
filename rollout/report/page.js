const list = document.getElementById("groups");
if (list) {
  const groups = [...list.children];

  // A browser keeps <noscript> as unparsed text, so a tree costs next to nothing until it is needed.
  const unpack = (group) => {
    const packed = group.querySelector("noscript");
    if (packed) packed.outerHTML = packed.textContent;
  };
  for (const group of groups) group.addEventListener("toggle", () => unpack(group));
  unpack(groups[0]);

  // The texts of a group's answers, each from the root of its tree to a leaf.
  const answers = (line, before) => {
    const text = before + [...line.querySelectorAll("span")].map((token) => token.textContent).join("");
    const branches = line.nextElementSibling?.matches("ul") ? [...line.nextElementSibling.children] : [];
    return branches.length ? branches.flatMap((branch) => answers(branch.firstElementChild, text)) : [text];
  };
  const texts = new Map();
  const textOf = (group) => {
    if (!texts.has(group)) {
      unpack(group);
      const about = [...group.querySelectorAll(".id, .tree > details .line")].map((part) => part.textContent);
      texts.set(group, [...about, ...answers(group.querySelector(".tree > .line"), "")].join("\0").toLowerCase());
    }
    return texts.get(group);
  };
  document.getElementById("find").addEventListener("input", ({ target }) => {
    for (const group of groups) group.hidden = !textOf(group).includes(target.value.toLowerCase());
    document.getElementById("shown").value = `${groups.filter((group) => !group.hidden).length} shown`;
  });

  document.getElementById("order").addEventListener("change", ({ target }) => {
    const sign = target.value.startsWith("-") ? -1 : 1;
    const name = target.value.replace("-", "");
    const rank = ({ dataset }) => (dataset[name] === "" ? Number.MAX_VALUE : sign * dataset[name]);
    list.append(...[...groups].sort((a, b) => rank(a) - rank(b)));
  });
}
