// Chooses a photo's tags from its scores, by the `rule` of polytag.json.

const AHEAD = 1e4; // Of any logit. It puts the groups' tags before the others.

// Returns the class and its ancestors. A parent of -1 marks a root.
function lineOf(index, parents) {
  const line = [];
  for (let at = index; at >= 0; at = parents[at] ?? -1) line.push(at);
  return line;
}

// Returns a function that tells whether a class, or one above it, has lost in its group.
function groupDecisions(scores, groups, parents) {
  const depth = (group) => Math.min(...group.map((index) => lineOf(index, parents).length));
  const losers = new Set();
  const hasLost = (index) => lineOf(index, parents).some((at) => losers.has(at));
  for (const group of [...groups].sort((a, b) => depth(a) - depth(b))) {
    const score = (index) => (hasLost(index) ? -1 : scores[index]);
    const best = group.reduce((first, other) => (score(other) > score(first) ? other : first));
    for (const index of group) if (index !== best) losers.add(index);
  }
  return hasLost;
}

// Returns the indices of the classes to list, best first. A parent comes before its children.
export function chooseTags(scores, about) {
  const { thresholds, one_of: groups = [], parents = [] } = about;
  const isSoftmax = about.scores === "softmax";
  const forced = new Set(about.target?.measure === "precision" ? [] : groups.flat());
  const hasLost = groupDecisions(scores, groups, parents);
  const reaches = (index) => !thresholds || forced.has(index) || scores[index] >= thresholds[index];
  const passing = [...scores.keys()].filter((index) => reaches(index) && !hasLost(index));

  function key(index) {
    const score = Math.min(Math.max(scores[index], 1e-300), 1 - 1e-16);
    const logit = Math.log(score) - (isSoftmax ? 0 : Math.log1p(-score));
    const ahead = !thresholds && forced.has(index) ? AHEAD : 0;
    return logit + (about.ranking_offsets?.[index] ?? 0) + ahead;
  }

  // Adds their ancestors, each of which ranks with the best class at or below it.
  function ranked(indices) {
    const keys = new Map();
    for (const index of new Set(indices.flatMap((each) => lineOf(each, parents)))) {
      for (const at of lineOf(index, parents)) {
        keys.set(at, Math.max(keys.get(at) ?? -Infinity, key(index)));
      }
    }
    const depth = (index) => lineOf(index, parents).length;
    const order = (a, b) => keys.get(b) - keys.get(a) || depth(a) - depth(b) || a - b;
    return [...keys.keys()].sort(order);
  }

  if (thresholds) return ranked(passing);
  const most = about.top_k + groups.length;
  if (!isSoftmax) return ranked(passing).slice(0, most);
  return ranked(passing.sort((a, b) => key(b) - key(a)).slice(0, most));
}
