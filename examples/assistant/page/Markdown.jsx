import { memo } from "react";
import ReactMarkdown from "react-markdown";
import remarkGfm from "remark-gfm";

const Link = ({ href, children }) => (
  <a href={href || undefined} target="_blank" rel="noreferrer">
    {children}
  </a>
);
// An image would be fetched at once, and its address could carry the chat's text away.
const components = { a: Link, img: ({ src, alt }) => <Link href={src}>{alt || "Image"}</Link> };

/** react-markdown shows HTML as text, and drops addresses that would run a script. */
export const Markdown = memo(({ children }) => (
  <div className="markdown">
    <ReactMarkdown remarkPlugins={[remarkGfm]} components={components}>
      {children}
    </ReactMarkdown>
  </div>
));
