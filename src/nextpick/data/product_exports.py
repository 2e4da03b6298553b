"""The column layouts of Google Merchant feeds and of Shopify's and WooCommerce's product exports."""

import html
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from nextpick.data.tables import ParsedRow, Table
from nextpick.records.events import BadEvent
from nextpick.records.metadata import Metadata, parse_number
from nextpick.records.values import normalize_price, parse_availability, split_categories, split_list

Row = dict[str, Any]

ID_COLUMNS = "id | g:id | Handle | URL handle"  # One of these marks the header line of an export.
_PARENT_ROW = "\0parent"
_MERCHANT_COLUMNS = (
    "availability",
    "item_group_id",
    "sale_price",
    "product_type",
    "google_product_category",
    "image_link",
)
_HTML_MARKUP = re.compile(r"</?[a-zA-Z!][^<>]*>|\\n")  # WooCommerce writes a line break as a backslash and `n`.


class ProductLayout:
    """A file in nextpick's own field names. Subclasses add the conventions of a shop system."""

    # The source of each field that is neither mapped nor the name of a column.
    default_sources: ClassVar[dict[str, str]] = {"group_id": "group_id"}

    def __init__(self, table: Table) -> None:
        self._table = table

    def has_variant_rows(self, id_columns: list[object]) -> bool:
        """Return whether rows with the same item id are variants to merge, rather than versions of one record."""
        return any(name.lower().startswith("variant") and name not in id_columns for name in self._table.column_names)

    def get_attribute_name(self, column: str) -> str:
        # The letter case of a spreadsheet's header is arbitrary.
        return column.lower() if self._table.separator else column

    def prepare_rows(self, rows: Iterator[ParsedRow]) -> Iterator[ParsedRow]:
        """Yield `rows` with their cells decoded, and with the cells that a variant inherits from its product."""
        return rows

    def derive_fields(self, row: Row, record: Metadata) -> None:
        """Add to `record` the fields that depend on several cells of `row`. Raises `BadEvent`."""

    def is_image_row(self, row: Row) -> bool:
        """Return whether `row` only adds an image to a product, and so needs no item id of its own."""
        return False

    def get_parent_row(self, row: Row) -> Row | None:
        """Return the row of a separate item whose price and availability summarize those of `row`."""
        return None

    def _find_column(self, source: str) -> str:
        """Return the first column that `source` names, or "", which is not a key of any row."""
        return next((str(path[0]) for path in self._table.resolve_paths(source)), "")

    def _apply_sale_price(self, record: Metadata, sale_price: Any, start_time: Any, end_time: Any) -> None:
        """Replace the price with `sale_price`, if that is positive and the current time is in the sale's period."""
        if (price := record.get("price")) is not None:
            record.setdefault("regular_price", self._parse_price(price))
        if sale_price is None or self._parse_price(sale_price) <= 0:
            return
        now = datetime.now(UTC)
        if (not start_time or _parse_sale_time(start_time) <= now) and (
            not end_time or now <= _parse_sale_time(end_time, is_end=True)
        ):
            record["price"] = sale_price

    def _parse_price(self, cell: Any) -> float:
        if (price := parse_number(normalize_price(str(cell), self._table.separator == ";"))) is None:
            raise BadEvent(f"price is invalid: expected a number in {str(cell)[:40]!r}")
        return price


class SupplementalFeedLayout(ProductLayout):
    """A file in nextpick's own field names, but keyed by `id` as a Merchant feed is."""

    default_sources: ClassVar[dict[str, str]] = ProductLayout.default_sources | {"item_id": "id"}


class MerchantLayout(ProductLayout):
    """Google Merchant Center's product data specification. Each variant has its own id."""

    default_sources: ClassVar[dict[str, str]] = {
        "item_id": "id | g:id",
        "title": "g:title",
        "text": "description | g:description",
        "price": "g:price",
    }

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._id, self._availability, self._sale_price, self._sale_period = (
            self._find_column(f"{name} | g:{name}")
            for name in ("id", "availability", "sale_price", "sale_price_effective_date")
        )
        self._product_type = self._find_column("product_type | g:product_type")
        self._taxonomy_path = self._find_column("google_product_category | g:google_product_category")

    def has_variant_rows(self, id_columns: list[object]) -> bool:
        return id_columns != [self._id]

    def get_attribute_name(self, column: str) -> str:
        return column.lower().removeprefix("g:").replace(" ", "_")

    def derive_fields(self, row: Row, record: Metadata) -> None:
        if self._sale_price:
            start_time, _, end_time = str(row.get(self._sale_period, "")).partition("/")
            self._apply_sale_price(record, row.get(self._sale_price), start_time, end_time)
        record.setdefault("available", row.get(self._availability))
        product_types = row.get(self._product_type) or []
        categories = [*product_types] if isinstance(product_types, list) else split_categories(str(product_types))
        if taxonomy_path := row.get(self._taxonomy_path):
            categories += taxonomy_path if isinstance(taxonomy_path, list) else [taxonomy_path]
        record.setdefault("categories", categories or None)


class ShopifyLayout(ProductLayout):
    """Shopify's product CSV, in its older and its current column names. Only a product's first row describes it."""

    default_sources: ClassVar[dict[str, str]] = {
        "item_id": "Handle | URL handle",
        "text": "Body (HTML) | Description",
        "price": "Variant Price",
        "group_id": "Handle | URL handle",
    }

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        find = self._find_column
        self._handle, self._title, self._vendor = find("Handle | URL handle"), find("Title"), find("Vendor")
        self._text, self._type = find("Body (HTML) | Description"), find("Type | Custom Product Type")
        self._taxonomy_path = find("Product Category | Standardized Product Type")
        self._statuses = find("Published | Published on online store"), find("Status")
        self._tracker = find("Variant Inventory Tracker | Inventory tracker")
        self._quantity = find("Variant Inventory Qty | Inventory quantity")
        self._policy = find("Variant Inventory Policy | Continue selling when out of stock")
        self._options = [(find(f"Option{n} Name"), find(f"Option{n} Value")) for n in (1, 2, 3)]
        price, sku = find("Variant Price | Price"), find("Variant SKU | SKU")
        self._variant_columns = {self._title, price, sku, self._quantity, self._options[0][1]}
        self._inherited_columns = {
            *(self._title, self._text, self._vendor, self._type, self._taxonomy_path, find("Tags"), *self._statuses),
            *(name_column for name_column, _ in self._options),
        }

    def has_variant_rows(self, id_columns: list[object]) -> bool:
        return True

    def prepare_rows(self, rows: Iterator[ParsedRow]) -> Iterator[ParsedRow]:
        products: dict[str, Row] = {}

        def link_row(row: Row) -> bool:
            handle = str(row.get(self._handle))
            if handle not in products and (self._title in row or not self._title):
                products[handle] = {column: row[column] for column in self._inherited_columns & row.keys()}
            if not self.is_image_row(row):
                row.update(products.get(handle, {}) | row)
            return handle in products

        return _link_rows(_decode_cells(rows, {self._text: _strip_html}), link_row)

    def is_image_row(self, row: Row) -> bool:
        return self._variant_columns.isdisjoint(row)

    def derive_fields(self, row: Row, record: Metadata) -> None:
        record.setdefault("brand", row.get(self._vendor))
        record.setdefault(
            "categories", [row[name] for name in (self._taxonomy_path, self._type) if name in row] or None
        )
        for name_column, value_column in self._options:
            if name_column in row and value_column in row:
                record.setdefault(str(row[name_column]).lower(), row[value_column])
        conditions = [row[column] for column in self._statuses if column in row]
        if self._quantity in row:
            is_tracked = self._tracker in row or not self._tracker
            allows_backorders = str(row.get(self._policy)).lower() in ("continue", "true")
            conditions.append(row[self._quantity] if is_tracked and not allows_backorders else True)
        record.setdefault("available", _combine_conditions(conditions))


class WooCommerceLayout(ProductLayout):
    """WooCommerce's product CSV. A variable product and each of its variations have a row and an id of their own."""

    default_sources: ClassVar[dict[str, str]] = {
        "item_id": "ID | SKU",
        "title": "Name",
        "text": "Description | Short description",
        "price": "Regular price",
        "brand": "Brands",
    }

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        find = self._find_column
        self._id, self._sku, self._type, self._parent = find("ID"), find("SKU"), find("Type"), find("Parent")
        self._published, self._visibility = find("Published"), find("Visibility in catalog")
        self._stock_status, self._quantity = find("In stock?"), find("Stock")
        self._backorders = find("Backorders allowed?")
        self._sale_columns = find("Sale price"), find("Date sale price starts"), find("Date sale price ends")
        self._options = [
            (name, find(f"Attribute {match[1]} value(s)"))
            for name in table.column_names
            if (match := re.fullmatch(r"Attribute (\d+) name", name, re.IGNORECASE))
        ]
        list_columns = find("Categories"), find("Tags"), find("Brands")
        text_columns = find("Description"), find("Short description")
        self._inherited_columns = {*list_columns, *text_columns, find("Name")}
        self._decoders: dict[str, Callable[[str], Any]] = {
            **dict.fromkeys(text_columns, _strip_html),
            **dict.fromkeys([*list_columns, *(column for _, column in self._options)], _split_comma_list),
        }

    def has_variant_rows(self, id_columns: list[object]) -> bool:
        return bool(self._parent)

    def prepare_rows(self, rows: Iterator[ParsedRow]) -> Iterator[ParsedRow]:
        parents: dict[str, Row] = {}  # by `id:ID` and by SKU, the two forms of the Parent column

        def link_row(row: Row) -> bool:
            if self._parent not in row:
                if self._parent and (not self._type or self._is_variable_product(row)):
                    parents[f"id:{row.get(self._id)}"] = parents[str(row.get(self._sku))] = row
                return True
            if parent := parents.get(str(row[self._parent])):
                row.update({column: parent[column] for column in self._inherited_columns & parent.keys()} | row)
                row[_PARENT_ROW] = parent
            return parent is not None

        return _link_rows(_decode_cells(rows, self._decoders), link_row)

    def get_parent_row(self, row: Row) -> Row | None:
        return row.get(_PARENT_ROW)

    def derive_fields(self, row: Row, record: Metadata) -> None:
        if self._sale_columns[0]:
            self._apply_sale_price(record, *map(row.get, self._sale_columns))
        for name_column, value_column in self._options:
            if name_column in row and value_column in row:
                record.setdefault(str(row[name_column]).lower(), row[value_column])
        conditions = []
        for each in row, row.get(_PARENT_ROW, {}):
            if self._published in each:
                conditions.append(str(each[self._published]) != "2" and each[self._published])  # 2 is pending review
            if each.get(self._visibility) == "hidden":
                conditions.append(False)
        if self._stock_status in row:
            conditions.append(row[self._stock_status])
        elif self._quantity in row:
            conditions.append(str(row.get(self._backorders)) in ("1", "notify") or row[self._quantity])
        record.setdefault("available", _combine_conditions(conditions))

    def _is_variable_product(self, row: Row) -> bool:
        return "variable" in str(row.get(self._type))


def detect_layout(table: Table) -> ProductLayout:
    """Return the layout that the column names of `table` indicate."""

    def has_column(source: str) -> bool:
        return bool(table.resolve_paths(source))

    shopify_columns = "Variant Price | Variant SKU | Variant Inventory Qty | Option1 Value | Body (HTML) | Published"
    if not has_column("item_id"):
        if has_column("URL handle") or (has_column("Handle") and has_column(shopify_columns)):
            return ShopifyLayout(table)
        if has_column("Regular price | Visibility in catalog") or "In stock?" in table.column_names:
            return WooCommerceLayout(table)
        if has_column("g:id") or (has_column("id") and any(map(has_column, _MERCHANT_COLUMNS))):
            return MerchantLayout(table)
        if has_column("id") and not has_column("sku | product_id"):  # Otherwise `id` may be a row number.
            return SupplementalFeedLayout(table)
    return ProductLayout(table)


def _decode_cells(rows: Iterator[ParsedRow], decoders: dict[str, Callable[[str], Any]]) -> Iterator[ParsedRow]:
    for row in rows:
        if record := row.record:
            for column, decode in decoders.items():
                if isinstance(cell := record.get(column), str):
                    record[column] = decode(cell)
        yield row


def _link_rows(rows: Iterator[ParsedRow], link_row: Callable[[Row], bool]) -> Iterator[ParsedRow]:
    """Yield `rows` after `link_row`. A row for which it finds no parent is retried last, as a sorted sheet requires."""
    deferred_rows = []
    for row in rows:
        if not row.record or link_row(row.record):
            yield row
        else:
            deferred_rows.append(row)
    for row in deferred_rows:
        link_row(row.record or {})
        yield row


def _combine_conditions(conditions: list[Any]) -> Any:
    """Return the first of `conditions` that does not mean available, so that validation reports an unknown word."""
    return next((each for each in conditions if not parse_availability(each)), True) if conditions else None


def _split_comma_list(text: str) -> list[str]:
    return split_list(html.unescape(text), at_commas=True)


def _strip_html(text: str) -> str:
    return " ".join(html.unescape(_HTML_MARKUP.sub(" ", text)).split())


def _parse_sale_time(cell: Any, is_end: bool = False) -> datetime:
    """Parse an ISO 8601 time, in UTC if it has no zone. An end date without a time includes its whole day."""
    text = re.sub(r" (?=\d:)", " 0", str(cell).strip())  # WooCommerce writes the hour without a leading zero.
    try:
        time = datetime.fromisoformat(text) + timedelta(days=is_end and ":" not in text)
    except ValueError, OverflowError:
        raise BadEvent(f"the sale date {text[:40]!r} is invalid. Expected a date such as 2027-01-02") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
