document.querySelector("#text").textContent = "first";
import.meta.hot.accept();
