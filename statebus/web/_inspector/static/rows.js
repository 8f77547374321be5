// From messages to rows: a result is shown in the card of its call, and not where it lies.

const cache = new WeakMap();

/**
 * Return the loaded messages that still have something to show, and each call's result by key.
 * `answers` has the keys of the calls that the message at each index answers.
 */
export function rowsOf({ messages, first_index }) {
  if (!cache.has(messages)) cache.set(messages, pair(messages, first_index));
  return cache.get(messages);
}

function pair(messages, firstIndex) {
  const rows = [];
  const results = new Map();
  const answers = new Map();
  let unanswered = [];

  function claim(block, index) {
    const calls = block.type === "tool_result" ? unanswered : [];
    const call =
      calls.find(({ key }) => key === block.call_key) ??
      calls.find(({ id }) => id === block.tool_use_id);
    if (!call) return false;
    results.set(call.key, block);
    answers.set(index, [...(answers.get(index) ?? []), call.key]);
    unanswered = unanswered.filter((other) => other !== call);
    return true;
  }

  messages.forEach((message, offset) => {
    const index = firstIndex + offset;
    // A card shows a call with its result, and either may have been erased without the other.
    const marked = (block) => (message.erased ? { ...block, erased: true } : block);
    const blocks = message.content.map(marked).filter((block) => !claim(block, index));
    // Providers reuse ids, and the nearest earlier message is the one that is meant.
    unanswered.unshift(...blocks.filter((block) => block.type === "tool_use"));
    // A result that has alternatives needs a row, from which to reach them.
    if (blocks.length || !message.content.length || message.alternatives) {
      rows.push({ message, blocks, index });
    }
  });
  return { rows, results, answers };
}
