"""Plain views of the products, served both at their URLs and through open_page."""
