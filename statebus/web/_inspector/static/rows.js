// From messages to rows: a result is shown in the card of its call, and not where it lies.

const cache = new WeakMap();

/** Return the loaded messages that still have something to show, and each call's result by key. */
export function rowsOf({ messages, first_index }) {
  if (!cache.has(messages)) cache.set(messages, pair(messages, first_index));
  return cache.get(messages);
}

function pair(messages, firstIndex) {
  const rows = [];
  const results = new Map();
  let unanswered = [];

  function claim(block) {
    const calls = block.type === "tool_result" ? unanswered : [];
    const call =
      calls.find(({ key }) => key === block.call_key) ??
      calls.find(({ id }) => id === block.tool_use_id);
    if (!call) return false;
    results.set(call.key, block);
    unanswered = unanswered.filter((other) => other !== call);
    return true;
  }

  messages.forEach((message, offset) => {
    const blocks = message.content.filter((block) => !claim(block));
    // Providers reuse ids, and the nearest earlier message is the one that is meant.
    unanswered.unshift(...blocks.filter((block) => block.type === "tool_use"));
    if (blocks.length || !message.content.length) {
      rows.push({ message, blocks, index: firstIndex + offset });
    }
  });
  return { rows, results };
}
