import { useEffect, useState, useSyncExternalStore } from "react";

function onVisibilityChange(listener) {
  document.addEventListener("visibilitychange", listener);
  return () => document.removeEventListener("visibilitychange", listener);
}

/**
 * The view of a store from client.js, which `open` returns.
 *
 * Over HTTP/1.1 all of a browser's tabs share six connections. So of the visible tabs that want
 * the same `name`, one holds the stream and passes each view on. Behind an HTTP/2 proxy,
 * `useSyncExternalStore(store.subscribe, store.getSnapshot)` is all that you need.
 */
export function useLive(name, open, isWanted = true) {
  const [view, setView] = useState(() => open().getSnapshot());
  const isHidden = useSyncExternalStore(onVisibilityChange, () => document.hidden);

  useEffect(() => {
    if (isHidden || !isWanted) return;
    const [store, tabs, done] = [open(), new BroadcastChannel(name), new AbortController()];
    function publish() {
      if (store.getSnapshot().connection === "connecting") return;
      setView(store.getSnapshot());
      tabs.postMessage(store.getSnapshot());
    }
    async function hold() {
      if (done.signal.aborted) return;
      const unsubscribe = store.subscribe(publish);
      await new Promise((resolve) => done.signal.addEventListener("abort", resolve));
      unsubscribe();
    }
    // Only a secure origin has locks. Elsewhere each tab holds its own stream.
    if (navigator.locks) {
      tabs.onmessage = ({ data }) => (data ? setView(data) : publish());
      tabs.postMessage(null); // Asks for the present view.
      navigator.locks.request(name, { signal: done.signal }, hold).catch(() => {});
    } else hold();
    return () => {
      done.abort();
      tabs.close();
    };
  }, [name, isHidden, isWanted]);

  return view;
}
