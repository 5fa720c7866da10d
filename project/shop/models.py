from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100, unique=True)
    units_sold = models.PositiveIntegerField(default=0, help_text="Kept up to date by summary.")
    search_terms = models.TextField(blank=True, help_text="Kept up to date by reindex.")

    def __str__(self) -> str:
        return self.name


class Sale(models.Model):
    product = models.ForeignKey(Product, on_delete=models.CASCADE)
    quantity = models.PositiveSmallIntegerField()
    sold_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"{self.quantity} of {self.product}"
