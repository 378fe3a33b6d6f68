// Fixing any label of a photo. A fix is a decision like that on a suspect, and is accepted at once.
const tagsByName = new Map(tags.map((tag) => [tag.name, tag.index]));
const groupOf = new Map(data.oneOf.flatMap((group) => group.map((tag) => [tag, group])));

// The corrections of a photo, as 1 or 0 by tag, from the earliest to the latest.
function fixesOf(name) {
  const own = corrections().filter(([photo, tag]) => photo === name && tagsByName.has(tag));
  return new Map(own.map(([, tag, adds]) => [tagsByName.get(tag), adds]));
}

// Whether the photo has the tag once it is corrected. An added tag takes the place of its group's.
function corrected(name, tag) {
  const fixes = fixesOf(name), chosen = [...fixes].findLast(([other, adds]) => adds && groupOf.get(tag)?.includes(other));
  return chosen ? Number(chosen[0] === tag) : fixes.get(tag);
}

const isChanged = (value, said) => value !== undefined && said !== (value ? "yes" : "no");

// Null takes the fix back.
function fix(name, tag, adds) {
  const place = byId("viewer").open ? byId("viewer") : byId("card"), tagName = tags[tag].name;
  changeDecisions((all) => {
    const pending = all.findLast(([photo, each, , accepted]) => photo === name && each === tagName && accepted);
    const isPending = (each) => keyOf(...each) === keyOf(...pending);
    if (adds !== null) all.push([name, tagName, adds, true]);
    else if (pending) all.splice(0, all.length, ...all.filter((each) => !isPending(each)));
  });
  redrawViewer();
  redrawLabels();
  drawFound();
  place.querySelector(`button[value="${tag}"]`)?.focus();
}

function fixNote(name, tag, said) {
  const value = corrected(name, tag);
  return isChanged(value, said) ? [element("b", { className: "accepted" }, value ? " → yes" : " → no")] : [];
}

function fixButton(name, tag, said) {
  const value = corrected(name, tag), isOwn = fixesOf(name).get(tag) === value;
  const has = value ?? Number(said === "yes"), undoes = isOwn && isChanged(value, said);
  const word = undoes ? "Undo" : has ? "Remove" : "Add", onclick = () => fix(name, tag, undoes ? null : 1 - has);
  return element("button", { value: tag, ariaLabel: `${word} ${tags[tag].name}`, onclick }, word);
}

function tagAdder(name) {
  const input = element("input", { placeholder: "Add another tag", ariaLabel: "Add another tag", dir: "auto" });
  input.setAttribute("list", "tag-names");
  input.oninput = () => input.setCustomValidity("");
  input.onfocus = () => {
    if (!byId("tag-names").children.length) byId("tag-names").append(...tags.map((tag) => element("option", { value: tag.name })));
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const typed = folded(input.value), tag = tagsByName.get(input.value) ?? tags.find((each) => folded(each.name) === typed)?.index;
    if (tag !== undefined) return fix(name, tag, 1);
    input.setCustomValidity("The model has no tag of this name.");
    input.reportValidity();
  };
  return element("form", { className: "controls", onsubmit }, input, element("button", {}, "Add"));
}
