from django.contrib import admin

from project.shop.models import Product, Sale

admin.site.register(Product, list_display=["name", "units_sold", "search_terms"])
admin.site.register(Sale, list_display=["sold_at", "product", "quantity"])
