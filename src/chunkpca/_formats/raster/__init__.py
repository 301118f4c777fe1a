"""GeoTIFF and the other raster formats of GDAL."""
