"""Google Merchant feeds, and Shopify's and WooCommerce's exports, load without preparation."""

import gzip
import random

import pytest

from nextpick.data.event_files import EventFile
from nextpick.data.metadata_files import read_metadata
from nextpick.errors import NextpickError

MERCHANT_TSV = """id\ttitle\tprice\tavailability\titem_group_id
B-1\tClay mug, blue\t12.50 USD\tin stock\tB
B-2\tClay mug, red\t24.00 USD\tout of stock\tB
C-1\tTeapot\t39.90 USD\tin_stock\tC
"""
FEED_FIELDS = """<g:id>1234567890123456789</g:id><title>Café mug</title><g:price>12.50 USD</g:price>
<g:availability>out_of_stock</g:availability><g:item_group_id>B</g:item_group_id>
<g:shipping><g:price>4.00 USD</g:price></g:shipping>
<g:product_type>Home &gt; Mugs</g:product_type><g:product_type><![CDATA[Gifts]]></g:product_type>"""
NAMESPACE = 'xmlns:g="http://base.google.com/ns/1.0"'
RSS_FEED = f"<rss {NAMESPACE}><channel><title>Shop</title>\n<item>{FEED_FIELDS}</item></channel></rss>"
ATOM_FEED = f"<feed {NAMESPACE}><id>shop</id><entry><id>tag:1</id>{FEED_FIELDS}</entry></feed>"
VARIANT_ROWS = """Handle,Title,Vendor,Tags,Published,Variant Price
wool-scarf,Wool scarf,Northloom,"Winter, Wool",TRUE,35.00
wool-scarf,,,,,35.00
wool-scarf,,,,,
felt-hat,Felt hat,Brimworks,Winter,FALSE,48.00
felt-hat,,,,,
"""
SHOPIFY_HEADERS = [
    "Handle,Title,Body (HTML),Product Category,Published,Status,Option1 Name,Option1 Value,Variant SKU,"
    "Variant Inventory Tracker,Variant Inventory Qty,Variant Inventory Policy,Variant Price,Image Src",
    "URL handle,Title,Description,Product category,Published on online store,Status,Option1 name,Option1 value,SKU,"
    "Inventory tracker,Inventory quantity,Continue selling when out of stock,Price,Product image URL",
]
SHOPIFY_ROWS = [
    'tea,Tea,"<p>Green &amp;\nfresh</p>","Food, Beverages & Tobacco > Tea",'
    "true,active,Size,S,T-S,shopify,0,deny,5,a.jpg",
    "tea,,,,,,,M,T-M,shopify,3,deny,8,",
    "tea,,,,,,,,,,,,,b.jpg",
    "sold-out,Pot,,,true,active,Title,Default Title,P,shopify,-1,deny,20,",
    "sold-out,,,,,,,,,,,,,c.jpg",
    "backorder,Cup,,,true,active,Title,Default Title,C,shopify,0,continue,4,",
    "untracked,Card,,,true,active,Title,Default Title,G,,0,deny,10,",
    "draft,Tray,,,true,draft,Size,S,D-S,shopify,5,deny,9,",
    "draft,,,,,,,M,D-M,shopify,5,deny,9,",
]
WOOCOMMERCE_CSV = r"""
ID,Type,SKU,Name,Published,Visibility in catalog,In stock?,Sale price,Regular price,Categories,Parent
10,variable,tee,Tee,1,visible,1,,,"Clothing > Tops, Home & Garden, Rock\, Pop",
11,variation,tee-s,Tee - S,1,visible,0,,15,,tee
12,variation,,Tee - M,1,visible,1,18,20,,id:10
21,variation,cap-s,Cap - S,1,visible,0,,9,,cap
20,variable,cap,Cap,1,visible,1,,,,
30,simple,mug,Mug,1,visible,backorder,,"7,50",,
40,simple,draft,Draft,'-1,visible,1,,5,,
50,simple,hidden,Hidden,1,hidden,1,,5,,
"""


@pytest.fixture
def read_items(tmp_path):
    def read_items(content, **mapping):
        (tmp_path / "feed").write_bytes(content if isinstance(content, bytes) else content.encode())
        return {item["item_id"]: item for item in read_metadata(EventFile(tmp_path / "feed", mapping), "item")}

    return read_items


def select_fields(items, *names):
    return {item_id: tuple(map(item.get, names)) for item_id, item in items.items()}


@pytest.mark.parametrize("mapping", [{}, {"item_id": "id"}, {"item_id": "id", "available": "availability"}])
def test_merchant_tsv(read_items, mapping):
    assert select_fields(read_items(MERCHANT_TSV, **mapping), "price", "available", "group_id") == {
        "B-1": (12.5, True, "B"),
        "B-2": (24, False, "B"),
        "C-1": (39.9, True, "C"),
    }


def test_merchant_variants_merge_when_keyed_by_group(read_items):
    items = read_items(MERCHANT_TSV, item_id="item_group_id")
    assert select_fields(items, "price", "available") == {"B": (12.5, True), "C": (39.9, True)}


def test_unknown_merchant_availability_is_rejected(read_items):
    with pytest.raises(NextpickError, match=r"line 3: available is invalid.*'ask us'"):
        read_items(MERCHANT_TSV.replace("out of stock", "ask us"))


@pytest.mark.parametrize(
    ("period", "expected_price"),
    [("", 8), ("2020-01-01T00:00-0800/2999-01-01T00:00-0800", 8), ("2020-01-01/2020-02-01", 10), ("2998-01-01/", 10)],
)
def test_sale_price_applies_in_its_period(read_items, period, expected_price):
    items = read_items(f"id,price,sale price,sale price effective date\na,10 EUR,8 EUR,{period}\n")
    assert select_fields(items, "price", "regular_price") == {"a": (expected_price, 10)}


def test_supplemental_feed_sets_only_its_own_fields(read_items):
    assert read_items("id,price\na,$19\n") == {"a": {"item_id": "a", "price": 19}}


@pytest.mark.parametrize("mapping", [{}, {"item_id": "id"}])
@pytest.mark.parametrize(
    "content",
    [
        RSS_FEED,
        ATOM_FEED,
        gzip.compress(RSS_FEED.encode(), mtime=0),
        f'<?xml version="1.0" encoding="ISO-8859-1"?>{RSS_FEED}'.encode("latin-1"),
        RSS_FEED.encode("utf-16"),
    ],
    ids=["rss", "atom", "gzip", "latin-1", "utf-16"],
)
def test_merchant_xml(read_items, content, mapping):
    items = read_items(content, **mapping)
    assert select_fields(items, "title", "price", "available", "group_id", "categories") == {
        "1234567890123456789": ("Café mug", 12.5, False, "B", ["Home > Mugs", "Gifts"])
    }


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (f'<!DOCTYPE rss [<!ENTITY a "b">]>{RSS_FEED}', "entity declaration 'a' is not allowed"),
        (RSS_FEED.removesuffix("</rss>"), "XML is invalid"),
        (RSS_FEED.replace("12.50 USD", "cheap"), "line 2: price is invalid"),
        (RSS_FEED.replace("Café mug", "x" * 2**21), "more than 1048576 characters"),
        ("<rss><channel/></rss>", "no <item> or <entry>"),
    ],
    ids=["entity", "truncated", "price", "size", "empty"],
)
def test_invalid_xml_is_rejected(read_items, content, expected_message):
    with pytest.raises(NextpickError, match=expected_message):
        read_items(content)


@pytest.mark.parametrize("mapping", [{}, {"item_id": "Handle", "available": "Published", "brand": "Vendor"}])
def test_empty_variant_rows_keep_product_fields(read_items, mapping):
    assert select_fields(read_items(VARIANT_ROWS, **mapping), "title", "available", "tags", "brand", "price") == {
        "wool-scarf": ("Wool scarf", True, ["Winter", "Wool"], "Northloom", 35),
        "felt-hat": ("Felt hat", False, ["Winter"], "Brimworks", 48),
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("header", SHOPIFY_HEADERS, ids=["older", "current"])
def test_shopify_offers_do_not_depend_on_row_order(read_items, header, seed):
    rows = random.Random(seed).sample(SHOPIFY_ROWS, len(SHOPIFY_ROWS))
    assert select_fields(read_items("\n".join([header, *rows])), "available", "price") == {
        "tea": (True, 8),
        "sold-out": (False, 20),
        "backorder": (True, 4),
        "untracked": (True, 10),
        "draft": (False, 9),
    }


@pytest.mark.parametrize("header", SHOPIFY_HEADERS, ids=["older", "current"])
def test_shopify_product_has_text_categories_and_options(read_items, header):
    items = select_fields(read_items("\n".join([header, *SHOPIFY_ROWS])), "text", "categories", "size")
    assert items["tea"] == ("Green & fresh", ["Food, Beverages & Tobacco > Tea"], ["S", "M"])


def test_shopify_variants_keyed_by_sku_inherit_from_product(read_items):
    items = read_items("\n".join([SHOPIFY_HEADERS[0], *SHOPIFY_ROWS[:3]]), item_id="Variant SKU")
    assert select_fields(items, "title", "group_id", "available") == {
        "T-S": ("Tea", "tea", False),
        "T-M": ("Tea", "tea", True),
    }


def test_woocommerce_offers(read_items):
    assert select_fields(read_items(WOOCOMMERCE_CSV), "available", "price", "group_id") == {
        "10": (True, 18, "10"),
        "11": (False, 15, "10"),
        "12": (True, 18, "10"),
        "20": (False, 9, "20"),
        "21": (False, 9, "20"),
        "30": (True, 7.5, None),
        "40": (False, 5, None),
        "50": (False, 5, None),
    }


def test_woocommerce_variation_inherits_categories(read_items):
    assert read_items(WOOCOMMERCE_CSV)["11"]["categories"] == ["Clothing > Tops", "Home & Garden", "Rock, Pop"]


def test_woocommerce_variation_without_sku_counts_for_its_parent(read_items):
    items = select_fields(read_items(WOOCOMMERCE_CSV, item_id="SKU"), "title", "available", "price")
    assert items["tee"] == ("Tee", True, 18)


@pytest.mark.parametrize(("cell", "expected_message"), [("1.23457E+18", "was rounded"), ("NULL", "placeholder")])
def test_unusable_item_id_is_rejected(read_items, cell, expected_message):
    with pytest.raises(NextpickError, match=expected_message):
        read_items(f"item_id,title\n{cell},Hat\n")


def test_json_array_attribute_is_a_list(read_items):
    items = read_items('item_id,regions,note\na,"[""de"", ""fr""]",[new]\n')
    assert select_fields(items, "regions", "note") == {"a": (["de", "fr"], "[new]")}
