"""Mistral Small 3.1 and 3.2, Ministral 3 and Devstral Small 2: a text model beside a vision tower."""

from jaxft.families.tower import WithTower

FAMILY = WithTower(text_types=("mistral", "ministral3"), auto_class="AutoModelForImageTextToText")
