// The text that one task has streamed, put together from the run's events and from the server's copy.

/** The server counts code points, where a JavaScript string counts UTF-16 units. */
const codePoints = (text) => Array.from(text);

export class StreamedText {
  #points = [];
  /** The chunks that came before the text that precedes them. */
  #early = [];
  #resets = 0;

  /** Whether some text has been missed, so that the server's copy is needed. */
  get hasGap() {
    return this.#early.length > 0;
  }

  /** The text after its first `offset` code points. */
  from(offset) {
    return this.#points.slice(offset).join("");
  }

  /** Takes a `progress` event with a chunk, or a `reset`. An event may repeat what is known. */
  take({ type, offset, chunk }) {
    if (type === "reset") {
      this.#points = [];
      this.#early = [];
      this.#resets += 1;
    } else if (offset > this.#points.length) {
      this.#early.push({ offset, chunk });
    } else {
      for (const point of codePoints(chunk).slice(this.#points.length - offset)) this.#points.push(point);
    }
  }

  /** Call this before asking for the server's copy. It returns the function that takes the copy. */
  expectCopy() {
    const resets = this.#resets;
    return (text) => {
      // The copy may be from before the reset.
      if (resets !== this.#resets) return;
      for (const piece of [{ offset: 0, chunk: text }, ...this.#early.splice(0)]) this.take(piece);
    };
  }
}

/** Whether an event adds to a task's text, or takes it back. */
export const isText = (event) => event.type === "reset" || (event.type === "progress" && event.chunk != null);
