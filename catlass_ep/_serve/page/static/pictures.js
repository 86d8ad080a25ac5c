// Holds the pictures that were pasted or dropped, until they are sent with a message.
import { element, picture } from "./turns.js";

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export class Pictures {
  #shelf;

  constructor(shelf) {
    this.#shelf = shelf;
  }

  async addFiles(files) {
    const other = files.find((file) => !file.type.startsWith("image/"));
    if (other) throw new Error(`${other.name} is no picture.`);
    this.add(await Promise.all(files.map(dataUrlOf)));
  }

  add(urls) {
    for (const url of urls) {
      const button = element("button", "", picture(url));
      button.title = button.ariaLabel = "Remove this picture";
      button.addEventListener("click", () => {
        button.remove();
        this.#showIfAny();
      });
      this.#shelf.append(button);
    }
    this.#showIfAny();
  }

  // Empties the shelf, and returns the data: URL of each picture.
  take() {
    const urls = [...this.#shelf.querySelectorAll("img")].map((image) => image.src);
    this.#shelf.replaceChildren();
    this.#showIfAny();
    return urls;
  }

  #showIfAny() {
    this.#shelf.hidden = !this.#shelf.children.length;
  }
}

// The pictures come first, so that other questions about them share their cache.
export function contentOf(text, urls) {
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text }] : text;
}
