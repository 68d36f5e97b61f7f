WITH sales AS (
    SELECT line.product_id, SUM(line.quantity) / 12.0 AS per_week
    FROM shop_order__lines AS line
    JOIN shop_order AS sale ON sale.id = line.order_id
    WHERE sale.status != 'refunded' AND sale.placed_at >= date('now', '-84 days')
    GROUP BY line.product_id
), cover AS (
    SELECT sku, name, category, stock, COALESCE(per_week, 0) AS per_week,
        CASE category WHEN 'gear' THEN 1 ELSE 6 END AS per_case
    FROM shop_product
    LEFT JOIN sales ON sales.product_id = shop_product.id
)
SELECT sku, name, category, stock, ROUND(per_week, 1) AS sold_per_week,
    ROUND(stock / NULLIF(per_week, 0), 1) AS weeks_left,
    CASE WHEN stock < 4 * per_week
        THEN CAST((8 * per_week - stock) / per_case + 0.999 AS INTEGER) * per_case
        ELSE 0
    END AS to_order
FROM cover
ORDER BY weeks_left NULLS LAST
