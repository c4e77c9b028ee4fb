"""`Model.predict`: cutting, padding and packing any input into a few compiled shapes."""
