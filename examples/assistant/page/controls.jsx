import { CircleAlert, X } from "lucide-react";

export function IconButton({ icon: Icon, label, className = "", ...props }) {
  return (
    <button
      type="button"
      className={`icon ${className}`}
      aria-label={label}
      title={label}
      {...props}
    >
      <Icon />
    </button>
  );
}

export function Notice({ children, className = "", onDismiss }) {
  return (
    <div role="alert" className={`notice ${className}`}>
      <CircleAlert />
      <span>{children}</span>
      {onDismiss && <IconButton icon={X} label="Dismiss" onClick={onDismiss} />}
    </div>
  );
}

/** For a textarea's onKeyDown: Enter submits its form, and Shift+Enter starts a new line. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}
